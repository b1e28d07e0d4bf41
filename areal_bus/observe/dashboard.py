"""`status --watch`: a run on one screen."""

from collections.abc import AsyncIterator, Iterator, Sequence

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.table import Table
from rich.text import Text

from areal_bus.events import Status, WorkerStatus
from areal_bus.observe.status import ENDED
from areal_bus.observe.status_text import remarks, worker_table
from areal_bus.observe.terminal import ROLE_COLOURS, console
from areal_bus.observe.text import one_line
from areal_bus.schedule.bottleneck import awaiting, busy

_LEVELS = "▁▂▃▄▅▆▇█"
_STYLES = {"error:": "red", "warning:": "yellow", "verdict:": "bold"}
_STATE_STYLES = {"running": "green", "finished": "green", "failed": "red", "crashed": "red"}
_NO_VERDICT = "no verdict: that takes a whole step with every role at work and groups still to start"
_ERROR_LINES = 6  # of a traceback, while the screen is live


async def watch(statuses: AsyncIterator[Status]) -> None:
    """Show a live view, and leave its last state on the screen. Without a terminal, print one per step."""
    screen, status = console(), await anext(statuses)
    if screen.is_terminal and status.state not in ENDED:
        try:
            with Live(console=screen, screen=True, auto_refresh=False) as live:
                live.update(Dashboard(status, fitted=True), refresh=True)
                async for status in statuses:
                    live.update(Dashboard(status, fitted=True), refresh=True)
        finally:
            screen.print(Dashboard(status))
        return
    screen.print(Dashboard(status))
    async for latest in statuses:
        if (latest.state, latest.version) != (status.state, status.version):
            screen.print("", Dashboard(latest))
            status = latest


class Dashboard:
    def __init__(self, status: Status, fitted: bool = False) -> None:
        self._status, self._fitted = status, fitted

    def __rich_console__(self, screen: Console, options: ConsoleOptions) -> RenderResult:
        status, width = self._status, options.max_width
        top = Table.grid()
        state = (status.state, _STATE_STYLES.get(status.state, "yellow"))
        name = (one_line(status.output), "bold")
        step = f"step {status.version} of {status.steps}"
        top.add_row(Text.assemble(name, "  ", state, "  ", step, overflow="fold"))
        top.add_row()
        top.add_row(_gauges(status, bar_width=min(width // 4, 40)))
        top.add_row()
        for label, text in remarks(status):
            shown = "\n".join(text.splitlines()[-_ERROR_LINES:]) if self._fitted else text
            top.add_row(Text(f"{label} {shown}", _STYLES.get(label, ""), overflow="fold"))
        if not status.verdict:
            top.add_row(Text(_NO_VERDICT, "dim"))
        yield top
        if status.workers:
            used = len(screen.render_lines(top, options.update(height=None))) + 2
            yield ""
            yield from _workers(status, screen.height - used if self._fitted else len(status.workers), width)


def _gauges(status: Status, bar_width: int) -> Table:
    gauges = Table.grid(padding=(0, 2))
    for wraps in (False, False, True):
        gauges.add_column(no_wrap=not wraps)
    if rewards := status.recent_rewards[-bar_width:]:
        low, high = min(rewards), max(rewards)
        words = f"{rewards[-1]:.3f} now, {low:.3f} to {high:.3f} in {len(rewards)} steps"
        gauges.add_row("reward", Text(_sparkline(rewards, low, high), "green"), words)
    if lags := status.recent_lags[-bar_width:]:
        bound = "no bound" if status.max_lag is None else f"staleness.max is {status.max_lag}"
        trend = _sparkline(lags, 0, max(*lags, status.max_lag or 0))
        gauges.add_row("lag", Text(trend, "blue"), f"{lags[-1]} now, {bound}")
    if status.state not in ENDED:
        ready, running, size = status.ready_groups, status.running_groups, max(status.buffer_size, 1)
        bar = _bar(ready / size, running / size, bar_width, "blue")
        gauges.add_row("buffer", bar, f"{ready} of {size} groups ready, {running} running")
    for role, shares in sorted(status.activities.items()):
        parts = sorted(shares.items(), key=lambda part: -part[1])
        words = ", ".join(
            f"{name.replace('_', ' ')} {share:.0%}"
            for name, share in parts
            if name != "idle" and share >= 0.01
        )
        bar = _bar(busy(shares), awaiting(shares), bar_width, ROLE_COLOURS[role])
        label = {"generator": "generators", "reward": "reward workers", "teacher": "teachers"}.get(role, role)
        gauges.add_row(label, bar, f"{busy(shares):.0%} busy{': ' if words else ''}{words}")
    return gauges


def _workers(status: Status, room: int, width: int) -> Iterator[Text]:
    """The table of workers. Silent and loading ones come first, so that a small screen still shows them."""

    def is_responding(worker: WorkerStatus) -> bool:
        return worker.silent_s <= status.silent_after_s

    workers = sorted(
        status.workers, key=lambda worker: (is_responding(worker), worker.ready, worker.role == "generator")
    )
    shown = workers if len(workers) <= room else workers[: max(room - 1, 0)]
    heading, *lines = worker_table(shown, widest_cell=max(width - 66, 12))
    yield Text(heading, "dim", no_wrap=True, overflow="ellipsis")
    for worker, line in zip(shown, lines, strict=True):
        text = Text(line, "" if is_responding(worker) else "red", no_wrap=True, overflow="ellipsis")
        text.stylize(ROLE_COLOURS[worker.role], 0, len(worker.role))
        yield text
    if hidden := len(workers) - len(shown):
        yield Text(f"and {hidden} more, which `areal-bus status` lists", "dim")


def _sparkline(values: Sequence[float], low: float, high: float) -> str:
    span = high - low or 1
    return "".join(_LEVELS[round((value - low) / span * (len(_LEVELS) - 1))] for value in values)


def _bar(full: float, half: float, width: int, colour: str) -> Text:
    """A bar with a solid and a shaded part, which can be told apart without colour."""
    solid, shaded = (min(round(share * width), width) for share in (full, full + half))
    return Text.assemble(("█" * solid + "▒" * (shaded - solid), colour), ("·" * (width - shaded), "dim"))
