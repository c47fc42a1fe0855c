"""A faulty wrapper, which the tests and benchmarks/testing.py must catch."""

import gymnasium


class Forgetful(gymnasium.Wrapper):
    """A wrapper of a user's own, which lets every so many proposals through, and does not say so."""

    def __init__(self, env, shield, every):
        super().__init__(env)
        self.shield, self.every, self.steps = shield, every, 0

    def reset(self, **arguments):
        self.state, info = self.env.reset(**arguments)
        return self.state, info

    def step(self, action):
        self.steps += 1
        allowed = self.shield.allowed(self.state)
        self.state, *rest = self.env.step(
            action if allowed[action] or not self.steps % self.every else allowed.argmax()
        )
        return self.state, *rest
