"""The tokenizer's entries in a GGUF file, from Hugging Face's tokenizer.json and tokenizer_config.json.

llama.cpp has two tokenizers for these models: "gpt2" is BPE on bytes, and "llama" is SentencePiece's. It cannot take a
regular expression for splitting the text first, but knows the usual ones by name.
"""

import re
from collections.abc import Iterator
from typing import Any

from ckport import Error, check_limit

Json = dict[str, Any]

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITTERS = {
    ("gpt2",): "gpt-2",
    ("digits", "gpt2"): "smollm",
    (_WORDS + r"\p{N}" + _REST,): "qwen2",
    (_WORDS + r"\p{N}{1,3}" + _REST,): "llama-bpe",
}
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_NEVER_MERGED = -1e9


def tokenizer_entries(tokenizer: Json, settings: Json, config: Json, size: int) -> Json:
    """`size` is the number of rows of the embedding, which may be padded. Raises `Error` for another kind."""
    match tokenizer.get("model"):
        case {"type": "BPE", "vocab": dict(vocabulary), "merges": list(merges)}:
            pairs = list(map(_pair, merges))
        case _:
            raise Error("its tokenizer is not BPE")
    tokens, types = _tokens(vocabulary, tokenizer.get("added_tokens") or [], size)
    numbers = {token: number for number, token in enumerate(tokens)}
    if tokenizer["model"].get("byte_fallback"):
        entries = _sentencepiece(tokenizer, tokens, types, pairs)
    else:
        entries = {"model": "gpt2", "pre": _splitter(tokenizer), "merges": [" ".join(pair) for pair in pairs]}
    entries |= {"tokens": tokens, "token_type": types}
    for short, name in _SPECIAL.items():
        match settings.get(f"{short}_token"), config.get(f"{short}_token_id"):
            case ((str(token) | {"content": str(token)}), _) if token in numbers:
                entries[f"{name}_token_id"] = numbers[token]
            case _, (int(number) | [int(number), *_]) if 0 <= number < size:
                entries[f"{name}_token_id"] = number
    adds_first, adds_last = _added_to_a_text(tokenizer)
    entries["add_bos_token"] = bool(settings.get("add_bos_token", adds_first))
    entries["add_eos_token"] = bool(settings.get("add_eos_token", adds_last))
    return {f"tokenizer.ggml.{key}": value for key, value in entries.items()}


def _pair(merge: Any) -> tuple[str, str]:
    match merge.split(" ") if isinstance(merge, str) else merge:
        case [str(first), str(second)]:
            return first, second
    raise Error(f"its tokenizer has the merge {merge!r:.80}, which is not a pair")


def _tokens(vocabulary: Json, added: Any, size: int) -> tuple[list[str], list[int]]:
    check_limit("leaves", size, "tokens")
    found = [(number, token, _NORMAL) for token, number in vocabulary.items()]
    for each in added if isinstance(added, list) else [added]:
        match each:
            case {"id": number, "content": str(token)}:
                # Some models leave their markers, such as <|fim_prefix|>, unflagged.
                is_control = each.get("special") or (token.startswith("<|") and token.endswith("|>"))
                found.append((number, token, _CONTROL if is_control else _USER_DEFINED))
            case _:
                raise Error(f"its tokenizer has the added token {each!r:.80}")
    tokens, types = [f"[PAD{number}]" for number in range(size)], [_UNUSED] * size
    for number, token, kind in found:
        if type(number) is not int or not 0 <= number < size:
            raise Error(f"its tokenizer has the token number {number!r:.80}, and its embedding only {size:,} rows")
        tokens[number], types[number] = token, kind
    return tokens, types


def _sentencepiece(tokenizer: Json, tokens: list[str], types: list[int], pairs: list[tuple[str, str]]) -> Json:
    """It joins the pair with the highest score first, so the order of the merges gives the scores."""
    scores = {first + second: -float(rank) for rank, (first, second) in reversed(list(enumerate(pairs)))}
    for number, token in enumerate(tokens):
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            types[number] = _BYTE
        elif token == (tokenizer["model"].get("unk_token") or "<unk>"):
            types[number] = _UNKNOWN
    steps = [*_steps(tokenizer.get("normalizer")), *_steps(tokenizer.get("pre_tokenizer"))]
    adds_space = any(
        step.get("type") == "Prepend"
        or (
            step.get("type") == "Metaspace"
            and step.get("prepend_scheme") != "never"
            and step.get("add_prefix_space", True)
        )
        for step in steps
    )
    by_token = [scores.get(token, _NEVER_MERGED) for token in tokens]
    return {"model": "llama", "pre": "default", "scores": by_token, "add_space_prefix": adds_space}


def _splitter(tokenizer: Json) -> str:
    splits = []
    for step in _steps(tokenizer.get("pre_tokenizer")):
        match step:
            case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
                splits.append(pattern)
            case {"type": "Digits", "individual_digits": True}:
                splits.append("digits")
            case {"type": "ByteLevel", "add_prefix_space": False}:
                splits += ["gpt2"] if step.get("use_regex", True) else []
            case _:
                splits.append("other")
    if tuple(splits) not in _SPLITTERS:
        raise Error("its tokenizer splits text in another way than those of GPT-2, Llama 3, Qwen 2 and SmolLM")
    return _SPLITTERS[tuple(splits)]


def _added_to_a_text(tokenizer: Json) -> tuple[bool, bool]:
    """Whether a special token is put before it, and after it."""
    for step in _steps(tokenizer.get("post_processor")):
        match step:
            case {"type": "TemplateProcessing", "single": [dict(), *_] as template} if isinstance(template[-1], dict):
                return "SpecialToken" in template[0], "SpecialToken" in template[-1]
    return False, False


def _steps(stage: Any) -> Iterator[Json]:
    """A stage of the tokenizer is nothing, one step, or a sequence of them."""
    match stage:
        case {"normalizers": list(steps)} | {"pretokenizers": list(steps)} | {"processors": list(steps)}:
            for step in steps:
                yield from _steps(step)
        case dict():
            yield stage
