"""The ablation's task: given a letter, say the next four of a shuffled alphabet that only rewards reveal."""

from areal_bus import Episode

ORDER = "qmzgvkteowhrxjpfusilny"
NEXT = dict(zip(ORDER, ORDER[1:] + ORDER[0], strict=True))


async def share_right(episode: Episode) -> float:
    """Graded here, so that the generator outpaces the trainer and the lag reaches its bound."""
    await episode.append(start := episode.row["question"])
    said = await episode.generate()
    return sum(NEXT.get(letter) == after for letter, after in zip(start + said, said, strict=False)) / 4
