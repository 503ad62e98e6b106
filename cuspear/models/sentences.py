"""How a sentence-transformers checkpoint turns texts into tokens, and tokens into one vector."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cuspear.dtypes import I32, Array
from cuspear.models.checkpoint import Checkpoint
from cuspear.models.config import Config
from cuspear.ops.text import POOLINGS

_MODULE_LISTS = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
_FLAG_NAMES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


@dataclass(frozen=True)
class Pooling:
    """Without modules.json it is the mean, as in sentence-transformers."""

    mode: str = "mean"
    normalizes: bool = False
    includes_prompt: bool = True

    @classmethod
    def of(cls, checkpoint: Checkpoint | None) -> "Pooling":
        if checkpoint is None or (listed := checkpoint.json("modules.json")) is None:
            return cls()
        if not isinstance(listed, list):
            raise ValueError(f"modules.json must be a JSON list, got {listed!r:.80}")
        modules = [Config(module, "modules.json: ") for module in listed]
        kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
        if kinds not in _MODULE_LISTS:
            raise ValueError(
                f"modules.json: {kinds} is not supported; it must be Transformer, Pooling[, Normalize]"
            )
        name = f"{modules[1].get('path')}/config.json"
        checkpoint.file(name)
        settings = checkpoint.settings(name)
        return cls(_mode(settings), "Normalize" in kinds, settings.choice("include_prompt", True, False))


def _mode(settings: Config) -> str:
    """Named by `pooling_mode`, or in older checkpoints by a flag for each."""
    flags = [key.removeprefix("pooling_mode_") for key, on in settings.values.items() if on is True]
    flagged = [_FLAG_NAMES.get(flag, flag) for flag in flags if f"pooling_mode_{flag}" in settings]
    modes = settings.get("pooling_mode", flagged)
    modes = modes if isinstance(modes, list) else [modes]
    if len(modes) != 1 or modes[0] not in POOLINGS:
        raise ValueError(
            f"{settings.where}pooling by {modes} is not supported; it must be one of {', '.join(POOLINGS)}"
        )
    return modes[0]


class Tokenizer:
    """The checkpoint's tokenizer.json, with its default prompt and its own limit on length."""

    def __init__(self, checkpoint: Checkpoint, most_tokens: int, padding_id: int) -> None:
        settings = checkpoint.settings("sentence_bert_config.json")
        own_limit = checkpoint.settings("tokenizer_config.json").number("model_max_length", most_tokens)
        self.max_length = min(settings.count("max_seq_length", int(own_limit)), most_tokens)
        self._lowers, self._padding_id = settings.choice("do_lower_case", False, True), padding_id
        self._tokenizer = checkpoint.tokenizer(self.max_length)

        prompts = checkpoint.settings("config_sentence_transformers.json")
        name = prompts.get("default_prompt_name", "")
        self.prompt = str(prompts.section("prompts").get(name)) if name else ""

    def __call__(self, texts: Sequence[str]) -> tuple[Array, Array]:
        """`(input_ids, attention_mask)`, padded on the right."""
        texts = [(self.prompt + text).strip() for text in texts]
        encoded = self._tokenizer.encode_batch([text.lower() for text in texts] if self._lowers else texts)
        rows = [encoding.ids for encoding in encoded]
        ids = np.full((len(rows), max(map(len, rows), default=0)), self._padding_id, I32)
        mask = np.zeros_like(ids)
        for index, row in enumerate(rows):
            ids[index, : len(row)], mask[index, : len(row)] = row, 1
        return ids, mask


def checked_texts(texts: str | Sequence[str]) -> list[str]:
    if not np.iterable(texts) or isinstance(texts, bytes | dict):
        raise TypeError(f"texts must be a string or a list of strings, got {type(texts).__name__}")
    listed = [texts] if isinstance(texts, str) else list(texts)
    for index, text in enumerate(listed):
        if not isinstance(text, str):
            raise TypeError(f"texts must be strings, got {type(text).__name__} at index {index}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text at index {index} is not valid Unicode: {error}") from error
    return listed
