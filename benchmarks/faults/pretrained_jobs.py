"""Short fine-tunes of pretrained models from Hugging Face. Their batches are small, for a CPU."""

from typing import Any

import torch
import transformers as hf
from scratch_jobs import TEXT, Job, digits, next_tokens, sampler
from torch import Tensor, nn
from torch.nn import functional as F

GPT2 = "distilbert/distilgpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PITCHES = {"low": 200, "middle": 600, "high": 1800}
_SAMPLE_RATE = 16_000


def _logits(model: Any, x: Tensor) -> Any:
    return model(x).logits


def _own_loss(model: Any, x: Tensor, y: Tensor) -> Any:
    return model(x, labels=y).loss


def _tokens(name: str) -> Any:
    return hf.AutoTokenizer.from_pretrained(name)(TEXT, verbose=False).input_ids


def language_model(name: str) -> Job:
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return Job(model, next_tokens(_tokens(name), 16, 2), 5e-5, _logits)


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter, which starts at zero."""

    def __init__(self, base: nn.Module, inputs: int, outputs: int) -> None:
        super().__init__()
        self.base = base
        self.lora_a, self.lora_b = (
            nn.Linear(inputs, 8, bias=False),
            nn.Linear(8, outputs, bias=False),
        )
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, x: Tensor) -> Any:
        return self.base(x) + 2 * self.lora_b(self.lora_a(x))


def lora(name: str) -> Job:
    job = language_model(name)
    job.model.requires_grad_(False)
    job.rate = 3e-4
    for module in list(job.model.modules()):
        for key in ("c_attn", "q_proj", "v_proj"):
            if (base := getattr(module, key, None)) is not None:
                sizes = base.weight.shape if key == "c_attn" else base.weight.shape[::-1]
                setattr(module, key, Adapted(base, *sizes))
    return job


def t5(name: str) -> Job:
    """It learns to continue a text."""
    rows = torch.tensor(_tokens(name)).unfold(0, 24, 24)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    return Job(model, sampler(rows[:, :16], rows[:, 16:], 2), 1e-4, own_loss=_own_loss)


def text_classifier(name: str) -> Job:
    """It learns whether a text has been reversed."""
    rows = torch.tensor(_tokens(name)).unfold(0, 12, 12)
    x, y = torch.cat([rows, rows.flip(1)]), torch.arange(2).repeat_interleave(len(rows))
    model = hf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    return Job(model, sampler(x, y, 8), 5e-5, _logits)


def sentence_encoder(name: str) -> Job:
    """It learns which halves of some texts belong together, and never uses its pooler."""

    def loss(model: Any, x: Tensor, y: Tensor) -> Tensor:
        a, b = F.normalize(model(torch.cat([x, y])).last_hidden_state.mean(1)).chunk(2)
        return F.cross_entropy(20 * a @ b.T, torch.arange(len(a)))

    rows = torch.tensor(_tokens(name)).unfold(0, 24, 24)
    model = hf.AutoModel.from_pretrained(name)
    return Job(model, sampler(rows[:, :12], rows[:, 12:], 4), 2e-5, own_loss=loss)


def image_classifier(name: str, side: int, rate: float) -> Job:
    x, y = digits()
    images = F.interpolate((x - 0.3) / 0.4, side, mode="bilinear").expand(-1, 3, -1, -1)
    model = hf.AutoModelForImageClassification.from_pretrained(
        name, num_labels=10, ignore_mismatched_sizes=True
    )
    return Job(model, sampler(images, y, 8), rate, _logits)


def _tones(seconds: float) -> tuple[Tensor, list[str]]:
    """Noisy tones, each with a word for its pitch."""
    words = list(_PITCHES) * 20
    pitches = torch.tensor([_PITCHES[word] for word in words]) * (1 + torch.rand(len(words)) / 5)
    times = torch.arange(int(seconds * _SAMPLE_RATE)) / _SAMPLE_RATE
    sounds = torch.sin(2 * torch.pi * pitches[:, None] * times)
    return sounds + torch.randn_like(sounds) / 10, words


def whisper() -> Job:
    name, frames = "openai/whisper-tiny", 100
    processor = hf.AutoProcessor.from_pretrained(name)
    model = hf.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    # The stock encoder takes 30 s of sound, and these tones have one.
    encoder = model.model.encoder
    encoder.embed_positions = nn.Embedding.from_pretrained(
        encoder.embed_positions.weight[: frames // 2].clone()
    )  # type: ignore[no-untyped-call]
    model.config.max_source_positions = frames // 2
    sounds, words = _tones(1)
    features = processor(list(sounds.numpy()), sampling_rate=_SAMPLE_RATE, return_tensors="pt")
    labels = processor.tokenizer(words, padding=True, return_tensors="pt").input_ids
    return Job(
        model, sampler(features.input_features[..., :frames], labels, 2), 1e-5, own_loss=_own_loss
    )


def wav2vec2() -> Job:
    name = "facebook/wav2vec2-base-960h"
    model = hf.AutoModelForCTC.from_pretrained(name)
    model.freeze_feature_encoder()
    sounds, words = _tones(0.4)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    labels = tokenizer([word.upper() for word in words], padding=True, return_tensors="pt")
    targets = labels.input_ids.masked_fill(labels.attention_mask == 0, -100)
    return Job(model, sampler(sounds / sounds.std(), targets, 2), 3e-5, own_loss=_own_loss)
