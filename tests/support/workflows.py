"""Workflows and scripted engines for tiny models."""

import asyncio
import random
import sys


async def repeat_the_hint(episode):
    """The letter is drawn after the first turn, so no policy can do better than chance without the second."""
    await episode.generate(1)
    letter = random.choice("wxyz")
    await episode.append(letter)
    return await episode.generate(1) == letter


async def three_turns(episode):
    for _ in range(3):
        response = await episode.generate()
        await episode.tell("abab")
    return await episode.grade(response)


class SetUpAndTornDown:
    """Says on stderr what happens to it. It waits, as one that opens and closes a connection would."""

    async def __aenter__(self):
        await asyncio.sleep(0.01)
        print("workflow: entered", file=sys.stderr, flush=True)

    async def __call__(self, episode):
        print("workflow: called", file=sys.stderr, flush=True)
        return await episode.grade(await episode.generate())

    async def __aexit__(self, *_):
        await asyncio.sleep(0.01)
        print("workflow: exited", file=sys.stderr, flush=True)


set_up_and_torn_down = SetUpAndTornDown()


async def broken(episode):
    await episode.generate()
    return 1 / 0


def speak_from_a_script(turns):
    """Stands in for a model that can program: each turn's text follows from the conversation so far."""
    from areal_bus.rollout.episode import Episode

    generate = Episode.generate

    async def scripted(self):
        await generate(self, 2)
        self.spoken = getattr(self, "spoken", 0) + 1
        heard = self._transcript.last_passage.text
        return (
            turns[self.spoken - 1]
            .replace("HEARD", "".join(filter(str.isdigit, heard)))
            .replace("NUMBER", self._name[-1])
        )

    Episode.generate = scripted
