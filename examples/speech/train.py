"""Fine-tunes Whisper on WAV files, which the job turns into log-mel frames."""

import pandas as pd
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import gradmesh

processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
whisper = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
rows = pd.read_csv("examples/data/speech/transcripts.csv")
# The model itself puts the start token before its labels.
rows["labels"] = [ids[1:] for ids in processor.tokenizer(list(rows.text)).input_ids]
example = {"input_features": torch.zeros(2, 80, 3000), "labels": torch.ones(2, 5).long()}
frames = {"input_features": {"audio": {"processor": processor}, "column": "audio"}}
model, data = gradmesh.export_torch(whisper, example), {"train": rows, "features": frames}
adamw = {"convention": "torch", "adamw": {"learning_rate": 3e-5}}
job = gradmesh.Job(model=model, data=data, losses={"output": "loss"}, optimizer=adamw)
result = gradmesh.run(job.replace(train={"batch_size": 4}), ranks=2, out="runs/speech")
print([round(step["loss"], 2) for step in result.metrics])
