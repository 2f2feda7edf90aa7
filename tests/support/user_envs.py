"""Environments as people write them. Use one as `--env games.py:NAME`."""

import random
import sqlite3
import time

import gymnasium


class Plain(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number, self.turn = int(self.np_random.integers(1000)), 0
        return f"Repeat {self.number}.", {}

    def step(self, action):
        self.turn += 1
        return "Again.", self.pay(action), self.turn == 2, False, self.info()

    def pay(self, action):
        return len(action) % 3 / 2

    def info(self):
        return {}


class IgnoresSeed(Plain):
    def reset(self, *, seed=None, options=None):
        self.number, self.turn = random.randrange(1000), 0
        return f"Repeat {self.number}.", {}


class GlobalDice(Plain):
    """Seeds the global generator, as gem and TextArena do, and draws from it again later."""

    def reset(self, *, seed=None, options=None):
        random.seed(seed)
        return super().reset(seed=seed)

    def step(self, action):
        return f"You drew {random.randrange(1000)}.", *super().step(action)[1:]


class SharedState(Plain):
    """Pays 2 an episode when played alone."""

    state = {}

    def reset(self, **options):
        begun = super().reset(**options)
        self.state["number"] = self.number
        return begun

    def pay(self, action):
        return float(self.state["number"] == self.number)


class SameChat(Plain):
    def reset(self, **options):
        seen, _ = super().reset(**options)
        self.chat = [{"role": "user", "content": seen}]
        return seen, self.info()

    def info(self):
        return {"messages": self.chat}


class Hangs(Plain):
    def pay(self, action):
        time.sleep(1000)


class Prints(Plain):
    def pay(self, action):
        print("got", action)
        return super().pay(action)


class OddMetric(Plain):
    def info(self):
        return {"metrics": {"ratio": float("nan") if self.number % 3 else 1.0}}


class OldGym(Plain):
    def step(self, action):
        return "", 0.0, True, {}


class NoReward(Plain):
    def pay(self, action):
        return None


class Exits(Plain):
    def pay(self, action):
        raise SystemExit(0)


class MeantToBeRandom(Plain):
    def pay(self, action):
        return random.random()


class SlowWithAConnection(Plain):
    now = most = 0

    def __init__(self):
        self.database = sqlite3.connect(":memory:")

    def pay(self, action):
        SlowWithAConnection.now += 1
        SlowWithAConnection.most = max(SlowWithAConnection.most, SlowWithAConnection.now)
        time.sleep(0.05)
        SlowWithAConnection.now -= 1
        return self.database.execute("select ?", [len(action) % 2]).fetchone()[0]


_DATABASE = sqlite3.connect(":memory:")


class SlowWithASharedConnection(SlowWithAConnection):
    def __init__(self):
        self.database = _DATABASE


class Counted(Plain):
    open = most = 0

    def __init__(self):
        Counted.open += 1
        Counted.most = max(Counted.most, Counted.open)

    def close(self):
        Counted.open -= 1

    def blind_reply(self, rng):
        return "a"


class CallsInItsChat(Plain):
    def reset(self, **options):
        said = {"role": "assistant", "content": None}
        said["tool_calls"] = [{"function": {"name": "look", "arguments": {"at": "lamp"}}}]
        chat = [{"role": "user", "content": "?"}, said, {"role": "tool", "content": "bright"}]
        return super().reset(**options)[0], {"messages": chat}


class PaysALittle(Plain):
    """Whatever the reply, an episode earns 0.01."""

    def pay(self, action):
        return 0.005

    def blind_reply(self, rng):
        return "a"


class CountedAndFailing(Counted):
    def pay(self, action):
        raise RuntimeError("the env broke")


class CountedAndSlow(Counted):
    """Its reward depends on the seed and the reply. It counts the steps that wait at once."""

    waiting = []
    most_waiting = 0

    def __init__(self, seconds=0.03, fails_on=None):
        super().__init__()
        self.seconds = seconds
        self.fails_on = fails_on

    def pay(self, action):
        self.waiting.append(self)
        CountedAndSlow.most_waiting = max(CountedAndSlow.most_waiting, len(self.waiting))
        time.sleep(self.seconds)
        self.waiting.remove(self)
        if action == self.fails_on:
            raise RuntimeError("the env broke")
        return int(self.np_random.integers(10)) * len(action) / 100

    def blind_reply(self, rng):
        return rng.choice(["a", "bb"])


class Masked(Plain):
    """From its second turn on, it has a mask and lists no replies."""

    def info(self):
        return {"action_mask": [1, 0]}


class NeedsAKey(Plain):
    def __init__(self, api_key=None, service=None):
        self.api_key = api_key
