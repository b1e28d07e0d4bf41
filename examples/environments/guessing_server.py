"""An OpenEnv environment, which knows nothing of areal-bus: guess a number from 1 to 9."""

import random
import re

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    guess: str


class Hint(Observation):
    hint: str


class Guessing(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, **_):
        self.secret = random.Random(seed).randint(1, 9)
        return Hint(hint="Pick a number from 1 to 9.")

    def step(self, action, **_):
        digit = re.search("[1-9]", action.guess)
        if not digit:
            return Hint(hint="Say a number.", reward=-0.1)
        if int(digit[0]) == self.secret:
            return Hint(hint="Right.", reward=1.0, done=True)
        return Hint(hint="Higher." if int(digit[0]) < self.secret else "Lower.")

    @property
    def state(self):
        return State()


app = create_fastapi_app(Guessing, Guess, Hint, max_concurrent_envs=16)
