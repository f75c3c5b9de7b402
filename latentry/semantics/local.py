"""A Hugging Face model on this machine."""

import json
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from latentry.core import DataWarning, stored, warn
from latentry.data.devices import check_device
from latentry.estimators.base import check_choice, check_count
from latentry.semantics.asking import needed_package

# A small model that may start as it likes writes "What is ...?", or just "Yes".
OPENINGS = ("Does", "Is")
ANSWER_TOKENS, QUESTION_TOKENS = 4, 32
BATCH_TOKENS = 4096


@stored("LocalModel")
@dataclass(frozen=True)
class LocalModel:
    """An instruction-tuned model run by ``transformers``: encoder-decoder or decoder-only.

    The weights are loaded at the first prompt that the cache lacks. The hub is contacted only if
    they are not on disk, and code that comes with a model is never run.

    Parameters
    ----------
    name : str
        A name on the Hugging Face hub, or a folder.
    device : str
    dtype : {"auto", "float32", "bfloat16"}
        "auto" is bfloat16 where the processor has instructions for it.
    batch_size : int
    max_tokens : int
        A longer prompt loses its middle, with a warning.
    """

    name: str
    _: KW_ONLY
    device: str = "cpu"
    dtype: str = "auto"
    batch_size: int = 32
    max_tokens: int = 1024

    def __post_init__(self) -> None:
        check_choice("dtype", self.dtype, ("auto", "float32", "bfloat16"))
        check_count("batch_size", self.batch_size)
        check_count("max_tokens", self.max_tokens, 16)

    @property
    def identity(self) -> str:
        return json.dumps([*self._source(), self.dtype, self.max_tokens])

    def answer(self, prompts: list[str]) -> list[str]:
        return self._generate(prompts, writing=False)

    def write(self, prompts: list[str]) -> list[str]:
        return self._generate(prompts, writing=True)

    def _source(self) -> tuple[str, int]:
        """The name, and when a folder last changed: new weights must not get old replies."""
        folder = Path(self.name)
        if not folder.is_dir():
            return str(self.name), 0
        times = (file.stat().st_mtime_ns for file in folder.iterdir() if file.is_file())
        return str(folder.resolve()), max(times, default=0)

    def _generate(self, prompts: list[str], writing: bool) -> list[str]:
        tokenizer, network = _load(*self._source(), str(self.device), self.dtype)
        replies = []
        for ids in _batches(self._tokens(tokenizer, network.config, prompts)):
            inputs = tokenizer.pad({"input_ids": ids}, return_tensors="pt").to(network.device)
            start = 1 if network.config.is_encoder_decoder else inputs["input_ids"].shape[1]
            written = network.generate(
                **inputs,
                do_sample=False,
                num_beams=1,
                repetition_penalty=1.0,
                pad_token_id=tokenizer.pad_token_id,
                **_steering(tokenizer, start, writing),
            )
            replies += tokenizer.batch_decode(written[:, start:], skip_special_tokens=True)
        return replies

    def _tokens(self, tokenizer: Any, config: Any, prompts: list[str]) -> list[list[int]]:
        chat = tokenizer.chat_template is not None
        prompts = [prompt.encode(errors="replace").decode() for prompt in prompts]
        if chat:
            turns = [[{"role": "user", "content": prompt}] for prompt in prompts]
            prompts = tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        rows = tokenizer(prompts, add_special_tokens=not chat, verbose=False)["input_ids"]
        room = getattr(config, "max_position_embeddings", None) or 2 * self.max_tokens + 64
        half = min(self.max_tokens, room - QUESTION_TOKENS) // 2
        if max(map(len, rows), default=0) > 2 * half:
            warn(f"a prompt of more than {2 * half:,} tokens lost its middle", DataWarning)
        return [ids[:half] + ids[-half:] if len(ids) > 2 * half else ids for ids in rows]


def _batches(rows: list[list[int]]) -> Iterator[list[list[int]]]:
    """Attention's memory grows with the square of the length, so long prompts go in fewer."""
    size = max(1, BATCH_TOKENS // max(map(len, rows), default=1))
    return (rows[start : start + size] for start in range(0, len(rows), size))


def _steering(tokenizer: Any, start: int, writing: bool) -> dict[str, Any]:
    """An answer ends at its first word, which is mostly one pass; a question at its mark."""
    import torch

    def ended(ids: Any, scores: Any, **_: Any) -> Any:
        replies = tokenizer.batch_decode(ids[:, start:], skip_special_tokens=True)
        done = ["?" in reply if writing else any(map(str.isalpha, reply)) for reply in replies]
        return torch.tensor(done, device=ids.device)

    def opening(ids: Any, scores: Any) -> Any:
        if ids.shape[1] > start:
            return scores
        first = [row[0] for row in tokenizer(list(OPENINGS), add_special_tokens=False)["input_ids"]]
        allowed = torch.full_like(scores, -torch.inf)
        allowed[:, first] = scores[:, first]
        return allowed

    return {
        "max_new_tokens": QUESTION_TOKENS if writing else ANSWER_TOKENS,
        "stopping_criteria": [ended],
        "logits_processor": [opening] if writing else [],
    }


@lru_cache(maxsize=1)
def _load(name: str, changed: int, device: str, dtype: str) -> tuple[Any, Any]:
    check_device(device)
    if dtype == "auto":
        dtype = "bfloat16" if _has_bfloat16(device) else "float32"
    try:
        tokenizer, network = _read(name, dtype, local_files_only=True)
    except OSError:
        tokenizer, network = _read(name, dtype, local_files_only=False)
    tokenizer.padding_side = "right" if network.config.is_encoder_decoder else "left"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer, network.to(device).eval()


def _read(name: str, dtype: str, **options: bool) -> tuple[Any, Any]:
    library, options = needed_package("transformers"), options | {"trust_remote_code": False}
    two_parts = library.AutoConfig.from_pretrained(name, **options).is_encoder_decoder
    kind = library.AutoModelForSeq2SeqLM if two_parts else library.AutoModelForCausalLM
    network = kind.from_pretrained(name, dtype=dtype, **options)
    return library.AutoTokenizer.from_pretrained(name, **options), network


def _has_bfloat16(device: str) -> bool:
    """In hardware: emulated, it is slower than float32."""
    import torch

    if device.startswith("cuda"):
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
