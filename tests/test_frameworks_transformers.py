"""The Transformers Trainer, in this process, with small models built from a config."""

import time

import pytest
import torch
from replaying import compare, entry, on_each_device
from torch.nn.utils.rnn import pad_sequence

import paceline
from paceline.replay import ledger

pytestmark = [on_each_device, pytest.mark.filterwarnings("ignore")]

WORDS, LONGEST = 50, 12
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "decoder_start_token_id": 0}


def sentence(shortest):
    length = int(torch.randint(shortest, LONGEST + 1, ()))
    return {"input_ids": torch.randint(1, WORDS, (length,))}


def padded(rows):
    """Now and then no row needs padding, and Transformers drops the mask."""
    rows = [row["input_ids"] for row in rows]
    ids = pad_sequence([*rows, torch.zeros(LONGEST, dtype=int)], batch_first=True)[:-1]
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.where(ids > 0, -100),
    }


def varying(rows):
    longest = max(len(row["input_ids"]) for row in rows)
    return {name: tensor[:, :longest].contiguous() for name, tensor in padded(rows).items()}


def trained(folder, name, collate, gpus=None, dropout=0.1, **options):
    import transformers

    def scenario(device):
        cls = getattr(transformers, name)
        rates = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], dropout)
        sizes = T5 if name.startswith("T5") else SIZES
        model = cls(cls.config_class(vocab_size=WORDS, **sizes, **rates))
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=40,
            per_device_train_batch_size=2,
            learning_rate=0.01,
            use_cpu=device == "cpu",
            save_strategy="no",
            disable_tqdm=True,
            **options,
        )
        arguments._n_gpu = gpus or arguments.n_gpu
        rows = [sentence(LONGEST - 2) for _ in range(80)]
        trainer = transformers.Trainer(model, arguments, collate, rows, rows[:16])
        return trainer.train().training_loss, trainer.evaluate()["eval_loss"], model

    return scenario


@pytest.mark.parametrize("collate", [padded, varying])
@pytest.mark.parametrize(
    "name", ["BertForMaskedLM", "GPT2LMHeadModel", "LlamaForCausalLM", "T5ForConditionalGeneration"]
)
def test_the_whole_model_is_replayed(tmp_path, device, name, collate):
    compare(trained(tmp_path, name, collate), device, [name, "AdamW"], share=0.3, tolerance=1e-9)


def test_mixed_precision_with_accumulation(tmp_path, device):
    scenario = trained(
        tmp_path, "BertForMaskedLM", padded, bf16=True, gradient_accumulation_steps=2
    )
    compare(scenario, device, "BertForMaskedLM", dtype=torch.float32)


def test_its_own_data_parallel_gets_resident_replicas(tmp_path, device):
    scenario = trained(tmp_path, "BertForMaskedLM", padded, gpus=2, dropout=0.0)
    compare(scenario, device, "BertForMaskedLM", share=0.3, tolerance=1e-9, replicas=2)
    assert entry("BertForMaskedLM").kind == "replicas", ledger.entries()


def test_the_doctor_names_a_slow_collator_and_the_trainers_own_setting(tmp_path, device):
    def slow(rows):
        begun = time.thread_time()
        while time.thread_time() - begun < 0.05:
            pass
        return padded(rows)

    with paceline.watch() as watch:
        trained(tmp_path, "BertForMaskedLM", slow)(device)
    finding = next(each for each in watch.verdict.findings if each.id == "input-bound")
    assert f":{slow.__code__.co_firstlineno})" in finding.evidence
    assert "dataloader_num_workers" in finding.remedy
