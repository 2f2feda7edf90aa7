"""A tokenizer as llama.cpp takes it: its tokens, its merges, and a name for how it splits words.

It is read from the tokenizer as it was loaded for the run, which may differ from the model's files.
"""

import json
import re
from collections.abc import Sequence

from gguf import GGUFWriter, TokenType
from transformers import PreTrainedTokenizerBase

from guessgym.files import JsonObject
from guessgym_train.models.formats.controls import control_tokens

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The steps that split a text into words, and whether a word in the vocabulary skips the merges.
_PRE_TOKENIZERS = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    ((_WORDS.replace("DIGITS", r"\p{N}"),), False): "qwen2",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"),), False): "dbrx",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"),), True): "llama-bpe",
}
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_NEVER_MERGED = -1e9


def obstacle(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Say what keeps this tokenizer from being written, as the end of a sentence on its model."""
    description = _description(tokenizer)
    is_bpe = description["model"]["type"] == "BPE"
    if is_bpe and (_is_sentencepiece(description) or _pre_tokenizer(description)):
        return None
    return "has a tokenizer of another kind"


def add_vocabulary(
    writer: GGUFWriter, tokenizer: PreTrainedTokenizerBase, size: int, stop_tokens: Sequence[int]
) -> None:
    """Add a token for each of the `size` rows of the model's embedding."""
    description = _description(tokenizer)
    merges = description["model"]["merges"]
    texts = {token: text for text, token in tokenizer.get_vocab().items()}
    tokens = [texts.get(token, f"[PAD{token}]") for token in range(size)]
    types = _token_types(tokenizer, tokens, _is_sentencepiece(description))
    writer.add_token_list(tokens)
    writer.add_token_types(types)

    if _is_sentencepiece(description):
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(_scores(tokens, merges))
        writer.add_add_space_prefix(_adds_space_after_marks(tokenizer))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer(description) or "default")
        writer.add_token_merges([" ".join(pair) for pair in merges])

    writer.add_add_bos_token(False)  # A chat template writes its own.
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    _add_stop_tokens(writer, tokenizer.eos_token_id, stop_tokens)


def _description(tokenizer: PreTrainedTokenizerBase) -> JsonObject:
    description: JsonObject = json.loads(tokenizer.backend_tokenizer.to_str())
    return description


def _is_sentencepiece(description: JsonObject) -> bool:
    return bool(description["model"]["byte_fallback"])


def _pre_tokenizer(description: JsonObject) -> str | None:
    """Return llama.cpp's name for the way in which the tokenizer splits words, if it has one."""
    whole = description["pre_tokenizer"]
    if whole is None:
        return None
    steps = []
    for step in whole.get("pretokenizers", [whole]):
        if step.get("add_prefix_space"):
            return None
        if step["type"] == "Split":
            steps.append(step["pattern"].get("Regex"))
        elif step.get("use_regex", True):  # Without its pattern, ByteLevel splits nothing.
            steps.append(step["type"])
    return _PRE_TOKENIZERS.get((tuple(steps), description["model"]["ignore_merges"]))


def _token_types(
    tokenizer: PreTrainedTokenizerBase, tokens: Sequence[str], has_byte_tokens: bool
) -> list[TokenType]:
    """Servers leave control tokens out of a reply's text, so a tag such as <think> is not one."""
    controls = control_tokens(tokenizer)
    added = tokenizer.added_tokens_decoder
    known = tokenizer.get_vocab()
    types = []
    for token, text in enumerate(tokens):
        if token in controls:
            types.append(TokenType.CONTROL)
        elif token in added:
            types.append(TokenType.USER_DEFINED)
        elif text not in known:
            types.append(TokenType.UNUSED)
        elif has_byte_tokens and _BYTE_TOKEN.fullmatch(text):
            types.append(TokenType.BYTE)
        else:
            types.append(TokenType.NORMAL)
    return types


def _scores(tokens: Sequence[str], merges: Sequence[Sequence[str]]) -> list[float]:
    """SentencePiece first makes the token with the highest score, as BPE does its first merge."""
    scores: dict[str, float] = {}
    for rank, pair in enumerate(merges):
        scores.setdefault("".join(pair), -float(rank))
    return [scores.get(text, _NEVER_MERGED) for text in tokens]


def _adds_space_after_marks(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Tell whether a text that follows a special token is read as if a space came first."""
    return bool(tokenizer.tokenize(f"{tokenizer.eos_token}a")[1].startswith("▁"))


def _add_stop_tokens(writer: GGUFWriter, end_token: int, stop_tokens: Sequence[int]) -> None:
    """llama.cpp has three keys with one token each. Ollama's own engine reads a list."""
    writer.add_eos_token_id(end_token)
    others = [token for token in stop_tokens if token != end_token]
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(token)
    writer.add_array("tokenizer.ggml.eos_token_ids", list(stop_tokens))
