"""A causal language model made of any mix of sequence mixers."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cuspear.arrays import Seed, random_generator
from cuspear.dtypes import BF16, Array
from cuspear.files import load
from cuspear.models.checkpoint import Checkpoint, Source
from cuspear.models.config import Config
from cuspear.models.decoder import Decoder
from cuspear.models.generation import Generation, check_room, checked_end_tokens, checked_prompts
from cuspear.models.language_format import MODEL_TYPE, saved_arguments, saved_config
from cuspear.models.llama import ARCHITECTURES, llama_arguments
from cuspear.models.mixers import Mixer, classes_by_name
from cuspear.models.model import Model
from cuspear.models.saving import OPTIMIZER, same_save, save_checkpoint
from cuspear.nn import Linear
from cuspear.nn.loading import check_names
from cuspear.nn.parameters import Tensors, checked_placement, prefixed
from cuspear.ops import checks
from cuspear.ops.linear import linear, linear_vjp
from cuspear.ops.loss import cross_entropy, cross_entropy_vjp
from cuspear.ops.norm import check_eps
from cuspear.ops.sampling import Sampler
from cuspear.optim import AdamW
from cuspear.runtime import memory
from cuspear.runtime.plan import round_up
from cuspear.state import State

IGNORED = -100  # The target of a token that the loss leaves out.


class LanguageModel(Model):
    """An embedding, a pre-norm stack of mixers and gated MLPs, and an output layer, named as in Llama.

    Each of `layers` is "phalanx", "kda", "gated_deltanet", "attention", `(name, options)`, or
    `(a Layer class, options)`, which is built as `cls(dim, dtype=..., device=..., rng=..., **options)`.

    `heads` is for attention, KDA and Gated DeltaNet given by name, and their `head_dim` is then dim / heads.
    Without it, `head_dim` is the largest power of two up to 128 that divides dim. `mlp_dim` defaults to 8/3
    of dim, rounded up to a multiple of 64. With `tie_embeddings` the embedding is the output layer too.
    `context_length` is the most tokens that `generate` lets a sequence have.
    """

    _fitting_state: int | None = None  # A hash of the shapes and types of the last state that was checked.

    def __init__(
        self,
        vocab_size: int,
        dim: int,
        layers: Sequence[Any],
        *,
        heads: int | None = None,
        mlp_dim: int | None = None,
        tie_embeddings: bool = False,
        eps: float = 1e-5,
        context_length: int | None = None,
        dtype: Any = BF16,
        device: str | None = None,
        rng: Seed = None,
    ) -> None:
        with checks.blaming("LanguageModel"):
            self.vocab_size = vocab_size = checks.count("vocab_size", vocab_size)
            self.dim = dim = checks.count("dim", dim)
            self.mlp_dim = round_up(8 * dim // 3, 64) if mlp_dim is None else checks.count("mlp_dim", mlp_dim)
            checks.choice("tie_embeddings", tie_embeddings, (True, False))
            self.tie_embeddings, self.eps = bool(tie_embeddings), check_eps(eps)
            self.context_length = (
                None if context_length is None else checks.count("context_length", context_length)
            )
            self._mixers = _parsed(layers, dim, None if heads is None else checks.count("heads", heads))
            placement = checked_placement(dtype, device, rng)
            self.model = Decoder(vocab_size, dim, self._mixers, self.mlp_dim, self.eps, **placement)
        self.lm_head = None if tie_embeddings else Linear(dim, vocab_size, bias=False, **placement)

    @property
    def output_weight(self) -> Array:
        """[vocab_size, dim]: that of `lm_head`, or of the embedding if they are tied."""
        return (self.lm_head or self.model.embed_tokens).weight

    def __call__(
        self, input_ids: Any, *, state: State | None = None, cu_seqlens: Any = None, last_only: bool = False
    ) -> Array:
        """The logits [B,T,vocab_size] of ids [B,T], which may be on the host, as lists too.

        `state`, from `init_state`, is updated in place. `cu_seqlens` packs sequences in a batch of 1.
        `last_only` computes only [sequences, 1, vocab_size], which is zeros for an empty packed sequence.
        """
        with checks.blaming("LanguageModel"):
            ids, cu_seqlens, sequences = self._checked_tokens(input_ids, cu_seqlens)
            checks.choice("last_only", last_only, (True, False))
            if last_only and cu_seqlens is None and ids.shape[1] == 0:
                raise ValueError(f"last_only needs a token, got input_ids of shape {list(ids.shape)}")
            if state is not None:
                self._check_state(state, sequences)
        hidden = self.model(ids, state=state, cu_seqlens=cu_seqlens, last_only=last_only)
        return linear(hidden, self.output_weight)

    def init_state(self, batch: int, max_length: int | None = None) -> State:
        """The state of `batch` sequences that have not started. Full attention needs `max_length`."""
        with checks.blaming("LanguageModel.init_state"):
            batch = checks.count("batch", batch, minimum=0)
            layers = [block.self_attn.init_state(batch, max_length) for block in self.model.layers]
        return State(layers=layers)

    def generate(
        self,
        prompts: Any,
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        eos_token_id: int | Iterable[int] | None = None,
        rng: Seed = None,
    ) -> list[list[int]]:
        """The new ids that follow each of `prompts`, which are lists of ids of any lengths.

        A sequence stops at the first of `eos_token_id`, which is included. A temperature of 0 is greedy.
        Otherwise a token is drawn from the `top_k` likeliest, cut to the fewest that hold `top_p` of their
        probability; tokens that tie with the last are kept. A seed for `rng` gives the same tokens again.
        """
        with checks.blaming("LanguageModel.generate"):
            prompts = checked_prompts(prompts, self.vocab_size)
            max_new_tokens = checks.count("max_new_tokens", max_new_tokens, minimum=0)
            check_room(prompts, max_new_tokens, self.context_length)
            sampler = Sampler.checked(self.vocab_size, temperature, top_k, top_p)
            end_tokens, generator = checked_end_tokens(eos_token_id, self.vocab_size), random_generator(rng)
        if not prompts or not max_new_tokens:
            return [[] for _ in prompts]
        return Generation(self, prompts, max_new_tokens, sampler, generator).finish(end_tokens)

    def loss(self, input_ids: Any, targets: Any, *, cu_seqlens: Any = None) -> Array:
        """The mean cross-entropy, as a float32 array with no axes.

        `targets` [B,T] are already shifted: each is the id that follows its input, or -100 to leave it out.
        """
        ids, targets, cu_seqlens = self._checked_batch("loss", input_ids, targets, cu_seqlens)
        logits = linear(self.model(ids, cu_seqlens=cu_seqlens), self.output_weight)
        return cross_entropy(logits, targets, ignore_index=IGNORED)

    def loss_and_grads(
        self, input_ids: Any, targets: Any, *, cu_seqlens: Any = None
    ) -> tuple[Array, Tensors]:
        """`loss`, and its gradients keyed like `state_dict()`."""
        ids, targets, cu_seqlens = self._checked_batch("loss_and_grads", input_ids, targets, cu_seqlens)
        hidden, pull_decoder = self.model.vjp(ids, cu_seqlens=cu_seqlens)
        loss, dhidden, dweight = self._output_gradients(hidden, targets)
        grads = prefixed("model", pull_decoder(dhidden, dweight if self.tie_embeddings else None))
        return loss, grads if self.tie_embeddings else grads | {"lm_head.weight": dweight}

    def save_pretrained(self, folder: Source, *, optimizer: AdamW | None = None) -> None:
        """Write config.json and model.safetensors, and the state of `optimizer`, as one atomic step.

        If that fails or the process is killed, `folder` holds the last checkpoint or this one, whole.
        `from_pretrained(folder, mixers=[classes])` reads it back, given any mixer classes of your own.
        """
        with checks.blaming("LanguageModel.save_pretrained"):
            if not isinstance(folder, str | os.PathLike):
                raise TypeError(f"folder must be a path, got {type(folder).__name__}")
            path = Path(folder).expanduser()
            if path.is_file():
                raise ValueError(f"folder must be a folder, got the file {path}")
            state = None if optimizer is None else self._checked_optimizer(optimizer).state_dict()
            config = saved_config(self, self._mixers)
        config |= {"has_optimizer": state is not None, "save_id": os.urandom(8).hex()}
        save_checkpoint(path, config, self.state_dict(), state)

    def load_optimizer(self, optimizer: AdamW) -> None:
        """Give `optimizer` the state that was saved together with the weights that `from_pretrained` read."""
        with checks.blaming("LanguageModel.load_optimizer"):
            self._checked_optimizer(optimizer)
            if not self._checkpoint:
                raise ValueError("this model does not come from from_pretrained")
            if not self._checkpoint.config.get("has_optimizer", False):
                raise ValueError(f"{self._checkpoint.source} was saved without optimizer=...")
            with same_save(self._checkpoint):
                state = load(self._checkpoint.file(OPTIMIZER))
        optimizer.load_state_dict(state)

    def _output_gradients(self, hidden: Array, targets: Array) -> tuple[Array, Array, Array]:
        """The logits and their gradient are the largest arrays of a step, and live no longer than this."""
        logits, pull_output = linear_vjp(hidden, self.output_weight)
        loss, pull_loss = cross_entropy_vjp(logits, targets, ignore_index=IGNORED)
        d = pull_output(pull_loss(1.0).logits)
        return loss, d.x, d.weight

    def _load(self, checkpoint: Checkpoint) -> None:
        with same_save(checkpoint):
            super()._load(checkpoint)
            if "format_version" in checkpoint.config:  # Published checkpoints may hold more than the model.
                check_names(self.state_dict(), checkpoint.shards)

    @classmethod
    def _arguments(cls, config: Config, mixers: Iterable[Any] = ()) -> dict[str, Any]:
        classes = classes_by_name(mixers)
        if config.choice("model_type", MODEL_TYPE, *ARCHITECTURES) != MODEL_TYPE:
            return llama_arguments(config)
        return saved_arguments(config, classes)

    def _check_state(self, state: State, sequences: int) -> None:
        """The whole state is checked first, or the layers before a misfit would already have advanced."""
        if not isinstance(state, State):
            raise TypeError(f"state must come from this model's init_state, got {type(state).__name__}")
        layout = hash((self.dtype, self.device, *((x.shape[1:], x.dtype) for x in state.arrays())))
        if layout != self._fitting_state:
            with checks.blaming("state must come from this model's init_state"):
                self.model.check_state(state)
            self._fitting_state = layout
        if len(state) != sequences:
            raise ValueError(f"state must have a row for each of the {sequences} sequences, got {len(state)}")

    def _checked_optimizer(self, optimizer: AdamW) -> AdamW:
        if not isinstance(optimizer, AdamW):
            raise TypeError(f"optimizer must be an optim.AdamW, got {type(optimizer).__name__}")
        if not optimizer._trains(self):
            raise ValueError("optimizer must have been made for this model, got that of another")
        return optimizer

    def _checked_tokens(self, input_ids: Any, cu_seqlens: Any) -> tuple[Array, Array, int]:
        """Both as arrays, and the number of sequences."""
        ids = memory.adopt_indices(input_ids, "input_ids")
        checks.indices("input_ids", ids, ["B", "T"])
        if isinstance(ids, np.ndarray):
            checks.below("input_ids", ids, self.vocab_size)
        cu_seqlens = None if cu_seqlens is None else memory.adopt_indices(cu_seqlens, "cu_seqlens")
        return ids, cu_seqlens, checks.sequence_count(cu_seqlens, *ids.shape)

    def _checked_batch(
        self, method: str, input_ids: Any, targets: Any, cu_seqlens: Any
    ) -> tuple[Array, Array, Array]:
        with checks.blaming(f"LanguageModel.{method}"):
            ids, cu_seqlens, _ = self._checked_tokens(input_ids, cu_seqlens)
            targets = memory.adopt_indices(targets, "targets")
            checks.indices("targets", targets, ids.shape)
            if isinstance(targets, np.ndarray):
                checks.below(f"targets other than {IGNORED}", targets[targets != IGNORED], self.vocab_size)
        return ids, targets, cu_seqlens


def _parsed(layers: Sequence[Any], dim: int, heads: int | None) -> list[Mixer]:
    if not isinstance(layers, list | tuple):
        raise TypeError(f"layers must be a list, such as ['phalanx', 'attention'], got {layers!r:.80}")
    if not layers:
        raise ValueError("layers must name at least one mixer, got none")
    mixers = []
    for index, entry in enumerate(layers):
        with checks.blaming(f"layers[{index}]"):
            mixers.append(Mixer.parse(entry, dim, heads))
    return mixers
