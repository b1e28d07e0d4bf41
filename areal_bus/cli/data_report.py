"""For `check`: what the model will see of the data, and what it will not."""

from collections.abc import Iterator, Sequence

from jinja2 import TemplateError

from areal_bus.config.schema import Config
from areal_bus.data.columns import quoted
from areal_bus.data.dataset import TaskSource
from areal_bus.errors import UserError
from areal_bus.images import Image, ImageToken
from areal_bus.records import Task
from areal_bus.rewards.frameworks import RewardInfo
from areal_bus.rollout.chat import Chat, Passage
from areal_bus.store.image_files import BadImage

SAMPLED_TASKS = 32
Sample = list[tuple[Task, Passage]]


def spread_evenly(tasks: TaskSource, most: int) -> list[Task]:
    """Not the first ones, because files are often sorted by source or difficulty."""
    count = min(len(tasks), most)
    return [tasks[number * len(tasks) // count] for number in range(count)]


def images_of(task: Task, tasks: TaskSource) -> list[Image]:
    return list(filter(None, map(tasks.image, task.images)))


def sample_prompts(name: str, tasks: TaskSource, chat: Chat) -> Sample:
    """As a run does, it leaves out a task whose image the model's processor refuses."""
    sample, refusals = [], []
    for task in spread_evenly(tasks, SAMPLED_TASKS):
        try:
            sample.append((task, chat.encode(task, images_of(task, tasks))))
        except TemplateError as error:
            refusals.append(why_refused(name, task, error))
            if not is_about_an_image(error):
                raise UserError(refusals[-1]) from None
    if refusals and not sample:
        raise UserError(f"a run would skip every sampled task. The first is {refusals[0]}")
    return sample


def is_about_an_image(error: TemplateError) -> bool:
    return isinstance(error.__cause__, BadImage)


def why_refused(name: str, task: Task, error: TemplateError) -> str:
    if is_about_an_image(error):
        return f"{name}, task {task.row + 1}: {str(error).rstrip('.')}. Pad or remove it."
    return f"{name}, task {task.row + 1}: the chat template refuses it: {error}."


def refused_image_lines(name: str, tasks: TaskSource, chat: Chat, sample: Sample) -> Iterator[str]:
    """For the tasks that `sample_prompts` has left out."""
    tried, kept = spread_evenly(tasks, SAMPLED_TASKS), [task for task, _ in sample]
    for task in [task for task in tried if task not in kept][:1]:
        try:
            chat.encode(task, images_of(task, tasks))
        except TemplateError as error:
            count = f"{len(tried) - len(kept)} of {len(tried)} sampled prompts of {name}"
            yield f"warning: {count} will be skipped. The first is {why_refused(name, task, error)}"


def too_long_lines(name: str, sample: Sample, config: Config) -> Iterator[str]:
    lengths, limit = [len(prompt.ids) for _, prompt in sample], config.rollout.max_prompt_tokens
    if too_long := sum(length > limit for length in lengths):
        yield (
            f"warning: {too_long} of {len(sample)} sampled prompts of {name} will be skipped. The longest "
            f"has {max(lengths)} tokens, and rollout.max_prompt_tokens is {limit}."
            + " images.processor decides how many an image takes."
            * any(task.images for task, _ in sample)
        )


def prompt_lines(prompt: Passage) -> Iterator[str]:
    of_images = sum(isinstance(token, ImageToken) for token in prompt.ids)
    share = f", {of_images} of them for images" if of_images else ""
    yield f"the first prompt, as the model will see it ({len(prompt.ids)} tokens{share}):"
    yield from (f"  | {line}" for line in prompt.text.split("\n"))


def unread_lines(
    name: str, tasks: TaskSource, rewards: Sequence[RewardInfo], config: Config
) -> Iterator[str]:
    named = {column for reward in rewards for column in reward.columns}
    if unread := [column for column in tasks.unread_columns if column not in named]:
        # What a user's code takes from a whole row cannot be seen from outside.
        may_read = [f"the reward {reward.name}" for reward in rewards if reward.takes_any_column]
        may_read += [
            "your command" if config.rollout.command else "your workflow"
        ] * config.rollout.runs_users_code
        caveat = f", unless {' or '.join(may_read)} takes them from the row" if may_read else ""
        yield f"columns of {name} that nothing reads{caveat}: {quoted(unread)}"
