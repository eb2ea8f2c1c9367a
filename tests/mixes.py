"""Random mixes of settings, for property tests."""

from specgui import Settings

USUAL = {
    "temperature": [0, 0.4, 1, 1.6],
    "temperature_last": [True],
    "top_k": [1, 5, 40],
    "top_p": [0.5, 0.9, 1],
    "min_p": [0.05, 0.3],
    "top_a": [0.2],
    "tfs": [0.9],
    "typical": [0.7],
    "xtc_probability": [0.5],
    "xtc_threshold": [0.05],
    "mirostat": [True],
    "mirostat_tau": [2],
    "mirostat_eta": [0.5],
    "repetition_penalty": [1.3],
    "presence_penalty": [0.6],
    "frequency_penalty": [-0.3, 0.4],
    "penalty_range": [-1, 12],
    "repetition_decay": [0, 6],
    "dry_multiplier": [0.8],
    "dry_base": [2],
    "dry_allowed_length": [1],
    "logit_bias": [{7: 4, 11: -100}],
    "ban_eos_token": [True],
}


def random_settings(chance, extreme=False):
    fields, mix = Settings.describe(), {}
    for name in chance.sample(sorted(USUAL), chance.randint(0, 10)):
        ends = [fields[name].low, fields[name].high] if extreme and fields[name].low is not None else []
        mix[name] = chance.choice(USUAL[name] + ends)
    return mix
