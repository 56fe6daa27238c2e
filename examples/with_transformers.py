"""A small BERT that classifies sequences, under the Transformers Trainer."""

import tempfile

import shared
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence

WORDS = 8000


def sentences(count, longest):
    lengths = torch.randint(longest // 8, longest + 1, (count,)).tolist()
    return [{"input_ids": torch.randint(1, WORDS, (length,))} for length in lengths]


def collator(length):
    """It pads to `length`, or else to each batch's longest sentence."""

    def collate(rows):
        ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
        ids = F.pad(ids, (0, length - ids.shape[1])) if length else ids
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids[:, 0] % 2}

    return collate


class Timing(transformers.TrainerCallback):
    def __init__(self, steps):
        self.stopwatch = shared.Stopwatch(steps)

    def on_step_end(self, args, state, control, **kwargs):
        self.stopwatch()


def main():
    options = shared.parse(__doc__, lengths=("padded", "varying"), precision=("fp32", "bf16"))
    layers, width, longest, batch = (2, 32, 16, 8) if options.tiny else (4, 256, 128, 32)
    config = transformers.BertConfig(
        vocab_size=WORDS,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        intermediate_size=4 * width,
    )
    model, timing = transformers.BertForSequenceClassification(config), Timing(options.steps)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=batch,
            bf16=options.precision == "bf16",
            use_cpu=not torch.cuda.is_available(),
            logging_steps=50,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            data_collator=collator(longest if options.lengths == "padded" else None),
            train_dataset=sentences(options.steps * batch, longest),
            eval_dataset=sentences(2 * batch, longest),
            callbacks=[timing],
        )
        trainer.train()
        trainer.evaluate()
    if trainer.is_world_process_zero():
        timing.stopwatch.finish(model, options)


if __name__ == "__main__":
    main()
