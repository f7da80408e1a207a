"""TRL's DPOTrainer with LoRA adapters, whose loss the model never sees."""

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl

import tensortap as tt
from tensortap.integrations.huggingface import TensortapCallback


@pytest.mark.filterwarnings("ignore:tensortap.*not all that was selected")
def test_dpo_is_judged_by_the_loss_that_it_optimizes(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(32)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    arguments = {"max_steps": 60, "logging_steps": 1, "learning_rate": 1e-2, "bf16": False}
    quiet = {"report_to": [], "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    trainer = trl.DPOTrainer(
        transformers.LlamaForCausalLM(config),
        args=trl.DPOConfig(str(tmp_path), gradient_accumulation_steps=2, **arguments, **quiet),
        train_dataset=datasets.Dataset.from_list(
            [{"prompt": "3 4 ", "chosen": "5 6", "rejected": "7 9"}] * 16
        ),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="0", eos_token="1"
        ),
        peft_config=peft.LoraConfig(),
        callbacks=[TensortapCallback(tmp_path / "run")],
    )
    trainer.train()
    trial = tt.create_trial(tmp_path / "run")
    logged = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    assert list(trial.tensor("loss").values().values()) == pytest.approx(logged, rel=1e-4)
    assert trial.check(tt.rules.LossNotDecreasing()) == []
    assert trial.tensor_names(regex="^gradient/.*lora_B.*weight")
