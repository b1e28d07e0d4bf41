"""Workflows and scripted engines for tiny models."""

import random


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
        heard = self._last_passage.text
        return (
            turns[self.spoken - 1]
            .replace("HEARD", "".join(filter(str.isdigit, heard)))
            .replace("NUMBER", self._name[-1])
        )

    Episode.generate = scripted
