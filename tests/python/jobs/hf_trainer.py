"""Fine-tunes the model in a folder with the Hugging Face Trainer, and prints its own figures."""

import json
import sys

import torch
import transformers

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], use_cache=False)
data = [{"input_ids": row, "labels": row} for row in torch.randint(256, (64, 16))]
arguments = transformers.TrainingArguments(
    "out",
    max_steps=5,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    dataloader_num_workers=1,
    logging_steps=1,
    save_steps=2,
    use_cpu=True,
    report_to=[],
)
trainer = transformers.Trainer(model, arguments, train_dataset=data)
trainer.train()
print(json.dumps(trainer.state.log_history[:-1]))
