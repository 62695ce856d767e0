"""A Piper voice says two sentences, and Whisper's decoder writes down what its encoder heard."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from bench import peers, sequence_peers

WHISPER = "Xenova/whisper-tiny"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = (
    "ðə nˈaɪt tɹˈeɪn lˈiːvz æt tˈɛn. ðə kˈaʊnsəl vˈoʊɾᵻd ˌɔn tˈuːzdeɪ tə ɹᵻpˈɛɹ ðɪ ˈoʊld bɹˈɪdʒ, "  # noqa: RUF001
    "wˌɪtʃ hɐzbɪn klˈoʊzd sˈɪns ðə flˈʌdz ʌv lˈæst wˈɪntɚ."  # noqa: RUF001
)
RATE, WINDOW, HOP, BANDS, SECONDS = 16_000, 400, 160, 80, 30
ENGLISH, END = [50258, 50259, 50359, 50363], 50257


def speak():
    config = json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_text("utf-8"))
    ids = [n for c in f"^{'_'.join(PHONEMES).join('__')}$" for n in config["phoneme_id_map"][c]]
    inputs = {"input": [ids], "input_lengths": [len(ids)], "scales": np.float32([0, 1, 0])}
    wave = peers.session(hf_hub_download(*VOICE)).run(None, inputs)[0].ravel()
    count = len(wave) * RATE // config["audio"]["sample_rate"]
    return np.fft.irfft(np.fft.rfft(wave), count) * count / len(wave)


def features(wave):
    """Whisper's log-mel spectrogram, whose scale is linear up to 1 kHz."""
    wave = np.pad(np.pad(wave, (0, SECONDS * RATE - len(wave))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(wave, WINDOW)[:-1:HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), BANDS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    bank = [
        np.interp(hertz, e := edges[n : n + 3], [0, 2 / (e[2] - e[0]), 0]) for n in range(BANDS)
    ]
    logs = np.log10(np.maximum(bank @ power.T, 1e-10))
    return np.float32((np.maximum(logs, logs.max() - 8) + 4) / 4)[None]


class Transcriber:
    """Greedy decoding in float32, with no cache."""

    def __init__(self):
        self._session = peers.session(sequence_peers.whisper_decoder(), spin=False)
        self._tokenizer = Tokenizer.from_file(hf_hub_download(WHISPER, "tokenizer.json")).compile()

    def __call__(self, hidden):
        names = [info.name for info in self._session.get_inputs() if "past" in info.name]
        inputs = dict.fromkeys(names, np.zeros((1, 6, 0, 64), np.float32))
        inputs |= {"encoder_hidden_states": hidden, "use_cache_branch": [False]}
        ids = list(ENGLISH)
        while len(ids) < 64 and ids[-1] != END:
            logits = self._session.run(["logits"], inputs | {"input_ids": [ids]})[0]
            ids.append(int(logits[0, -1].argmax()))
        return self._tokenizer.decode(ids[len(ENGLISH) : -1]).strip()
