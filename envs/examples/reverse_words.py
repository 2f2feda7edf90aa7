"""Write three or four words in reverse order. With `unseen`, they are words kept from training."""

import random

import gymnasium

Info = dict[str, object]

CHARACTERS = "".join(map(chr, range(32, 127)))  # printable ASCII
WORDS = """
air arm art baby back ball bank bed bell bird blue boat body bone book box boy bread bridge cake car
card cat chair child city class clock cloud coat cold corn cow cup dark day desk dog door dream
dress drink duck ear earth egg eye face farm field fire fish floor food foot forest fox friend fruit
game garden gate gift girl glass gold grass green hair hand hat head heart hill home horse house ice
iron island key king lake lamp land leaf leg letter light lion map market milk money moon mouse
music name night nose ocean oil paper park pen plant queen rain red ring river road rock roof room
rose salt sand school sea ship shoe sky snow song star stone storm street sugar sun table tea town
train tree wall water wheel white wind window wing winter wolf wood world year
""".split()  # noqa: SIM905
UNSEEN_WORDS = WORDS[::4]
TRAINING_WORDS = [word for word in WORDS if word not in UNSEEN_WORDS]


class ReverseWords(gymnasium.Env[str, str]):
    """The reward is the share of words in their place."""

    def __init__(self, unseen: bool = False) -> None:
        self.vocabulary = UNSEEN_WORDS if unseen else TRAINING_WORDS
        self.observation_space = gymnasium.spaces.Text(200, min_length=0, charset=CHARACTERS)
        self.action_space = self.observation_space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[str, Info]:
        """Draw the words."""
        super().reset(seed=seed)
        count = int(self.np_random.integers(3, 5))
        self.words = self.np_random.choice(self.vocabulary, count, replace=False).tolist()
        return f"Reverse the words: {' '.join(self.words)}", {"level": f"{count} words"}

    def step(self, action: str) -> tuple[str, float, bool, bool, Info]:
        """Score the one reply of the episode."""
        given = action.split()
        wanted = self.words[::-1]
        in_place = [word for word, right in zip(given, wanted, strict=False) if word == right]
        reward = len(in_place) / max(len(given), len(wanted))
        return "", reward, True, False, {"is_success": given == wanted}

    def blind_reply(self, rng: random.Random) -> str:
        """Return the words in any order: a well-formed reply that does not know the solution."""
        return " ".join(rng.sample(self.words, len(self.words)))
