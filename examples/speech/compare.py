"""Follows the recipe of train.py in plain PyTorch."""

import pandas as pd
import soundfile
import torch
from scipy.signal import resample_poly
from torch.nn.utils.rnn import pad_sequence
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from examples.speech.make_data import FOLDER, RATE

BATCH_SIZE = 4


def main() -> None:
    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    whisper = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").train()
    extractor = processor.feature_extractor
    rate = extractor.sampling_rate
    rows = pd.read_csv(FOLDER / "transcripts.csv").sample(frac=1, random_state=0)
    optimizer = torch.optim.AdamW(whisper.parameters(), 3e-5)
    losses = []
    for first in range(0, len(rows), BATCH_SIZE):
        batch = rows.iloc[first : first + BATCH_SIZE]
        sounds = [resample_poly(soundfile.read(path)[0], rate, RATE) for path in batch.audio]
        frames = extractor(sounds, sampling_rate=rate, return_tensors="pt")
        ids = [torch.tensor(each[1:]) for each in processor.tokenizer(list(batch.text)).input_ids]
        loss = whisper(**frames, labels=pad_sequence(ids, True, -100)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(round(loss.item(), 2))
    print(losses)


if __name__ == "__main__":
    main()
