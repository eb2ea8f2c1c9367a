"""Small draft heads, made, saved and run by the `speculators` and `dflash` packages."""

import json
import sys
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from tiny_models import oracle
from transformers import AutoConfig

# Its loader of training data needs heavy packages, and no model uses it.
sys.modules["speculators.train.data"] = mock.Mock(BatchType=dict)

import dflash.model  # noqa: E402
import speculators  # noqa: E402
from speculators.proposals.greedy import GreedyTokenProposalConfig  # noqa: E402

TARGET_LAYERS, BLOCK, MASK = 7, 5, 1
LAYERS = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e4},
    "attn_implementation": "eager",
}
WINDOWED = {"use_sliding_window": True, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}


class Reference:
    """`rows(ids, last)` has logits for the tokens after `ids[last]`, each as if those before it had been guessed."""

    depth = 4

    def __init__(self, target_folder):
        self.target = oracle(target_folder).requires_grad_(False)

    def logits(self, context, path):
        with torch.no_grad():
            return self.rows([*context, *path], [len(context) - 1])[0, len(path)].numpy()

    def accepted(self, prompt, reply):
        """For each pass of a greedy chain that checks `depth` guesses."""
        ids, last, lengths = [*prompt, *reply], len(prompt), []
        while last < len(ids) - 1:
            with torch.no_grad():
                guesses = self.token_ids[self.rows(ids, [last])[0].argmax(1)].tolist()
            right = [guess == token for guess, token in zip(guesses, ids[last + 1 : -1], strict=False)]
            lengths.append([*right, False].index(False))
            last += 1 + lengths[-1]
        return lengths

    def fit(self, texts, start, steps):
        optimizer = torch.optim.Adam([p for p in self.model.parameters() if p.requires_grad], 4e-3)
        for step in range(steps):
            ids = texts[step % len(texts)]
            lasts = range(start, len(ids) - self.depth)
            wanted = torch.tensor([ids[last + 1 :][: self.depth] for last in lasts])
            columns = torch.searchsorted(self.token_ids, wanted).clamp_max(len(self.token_ids) - 1)
            columns[self.token_ids[columns] != wanted] = -100
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(self.rows(ids, lasts).flatten(0, 1), columns.flatten()).backward()
            optimizer.step()

    def _states(self, ids, layers):
        states = self.target(torch.tensor([ids]), output_hidden_states=True).hidden_states
        return torch.cat([states[layer] for layer in layers], -1)

    def _randomize(self):
        torch.manual_seed(5)
        for weight in self.model.parameters():
            weight.data.normal_(*((1, 0.2) if weight.ndim == 1 else (0, weight.shape[-1] ** -0.5)))


class FromSpeculators(Reference):
    def __init__(self, target_folder, kind, family, layers, short=True, **values):
        super().__init__(target_folder)
        algorithm = speculators.SpeculatorsConfig(
            algorithm=kind.lower(),
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=self.depth)],
            default_proposal_method="greedy",
            verifier=speculators.VerifierConfig(name_or_path=str(target_folder), architectures=["LlamaForCausalLM"]),
        )
        self.token_ids = torch.tensor([token for token in range(320) if token % 5 or not short])
        config = getattr(speculators, f"{kind}SpeculatorConfig")(
            transformer_layer_config=AutoConfig.for_model(family, **LAYERS | layers),
            speculators_config=algorithm,
            draft_vocab_size=len(self.token_ids),
            **values,
        )
        self.model = getattr(speculators, f"{kind}DraftModel")(config).eval()
        self._randomize()
        is_known = torch.isin(torch.arange(320), self.token_ids)
        self.model.load_vocab_mappings(is_known, self.token_ids - torch.arange(len(self.token_ids)))
        self.model.load_verifier_weights()

    def save(self, folder):
        self.model.save_pretrained(folder)
        return folder


class Eagle(FromSpeculators):
    def __init__(self, target_folder, layout="speculators", family="llama", layers=1, **values):
        super().__init__(target_folder, "Eagle3", family, {"num_hidden_layers": layers}, **values)
        self.layout, self.taps = layout, values.get("eagle_aux_hidden_state_layer_ids", [2, 3, 4])
        if layout != "speculators":
            self.model.embed_tokens.weight.data = self.target.get_input_embeddings().weight.clone()

    def rows(self, ids, lasts):
        ids, steps = [*ids, *[0] * self.depth], []
        with self.model.lm_head.register_forward_hook(lambda module, given, logits: steps.append(logits[0])):
            following = torch.tensor([ids[1:]])
            self.model(self._states(ids[:-1], self.taps), following, torch.zeros_like(following), ttt_steps=self.depth)
        return torch.stack(steps, 1)[[last - 1 for last in lasts]]

    def save(self, folder):
        """The older layouts have a flat config, another name for the layer, and no embedding."""
        super().save(folder)
        if self.layout == "speculators":
            return folder
        nested, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
        config = nested["transformer_layer_config"] | {"draft_vocab_size": nested["draft_vocab_size"]}
        weights = {name.replace("layers.0.", "midlayer."): w for name, w in weights.items() if "embed" not in name}
        if self.layout == "SpecForge":
            config["architectures"] = ["LlamaForCausalLMEagle3"]
            config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in self.taps]}
            save_file(weights, folder / "model.safetensors")
        else:
            (folder / "model.safetensors").unlink()
            torch.save(weights, folder / "pytorch_model.bin")
        (folder / "config.json").write_text(json.dumps(config))
        return folder


class Block(FromSpeculators):
    def __init__(self, target_folder, kind="DFlash", family="qwen3", layout="speculators", **values):
        size = self.depth + (kind == "DFlash")
        shared = {"block_size": size, "mask_token_id": MASK, "aux_hidden_state_layer_ids": [1, 4, 6]}
        super().__init__(target_folder, kind, family, {"num_hidden_layers": 2}, **shared | values)
        self.kind, self.layout = kind, layout

    def rows(self, ids, lasts):
        ids = torch.tensor([[*ids, *[0] * 2 * BLOCK]])
        states, anchors = self._states(ids[0].tolist(), self.model.target_layer_ids), torch.zeros_like(ids)
        anchors[0, list(lasts)] = 1
        # Its forward pass gives only a loss, so the logits are taken on their way to that.
        with mock.patch(f"{type(self.model).__module__}.compute_metrics", return_value=(0, {})) as metrics:
            self.model(states, ids, anchors, states[..., :64], torch.zeros_like(ids), max_anchors=len(lasts))
        logits, _, self.log_odds, *_ = metrics.call_args.args
        return logits.view(len(lasts), self.model.block_size, -1)[:, -self.depth :]

    def save(self, folder):
        """DeepSpec's layout has a flat config that names layers' outputs, and copies of the target's tables."""
        super().save(folder)
        if self.layout == "DeepSpec":
            nested = json.loads((folder / "config.json").read_text())
            own = {
                key: value
                for key, value in nested.items()
                if any(w in key for w in ("markov", "confid", "mask", "block"))
            }
            own |= {
                "target_layer_ids": [0, 3, 5],
                "num_target_layers": TARGET_LAYERS,
                "architectures": ["Qwen3DSparkModel"],
            }
            (folder / "config.json").write_text(json.dumps(nested["transformer_layer_config"] | own))
            weights = {name: w.clone() for name, w in self.model.state_dict().items() if "verifier" not in name}
            save_file(weights, folder / "model.safetensors")
        return folder


class OriginalDFlash(Reference):
    token_ids = torch.arange(320)

    def __init__(self, target_folder, **values):
        super().__init__(target_folder)
        own = {"block_size": BLOCK, "num_target_layers": TARGET_LAYERS, "attn_implementation": "sdpa"}
        own["dflash_config"] = {"mask_token_id": MASK, "target_layer_ids": [0, 2, 5]}
        self.model = dflash.model.DFlashDraftModel(
            AutoConfig.for_model("qwen3", num_hidden_layers=2, **LAYERS | own | values)
        ).eval()
        self._randomize()

    def rows(self, ids, lasts):
        states, blocks = self.target(torch.tensor([ids]), output_hidden_states=True).hidden_states, []
        features = dflash.model.extract_context_feature(states, self.model.target_layer_ids)
        for last in lasts:
            block = self.target.get_input_embeddings()(torch.tensor([[ids[last], *[MASK] * self.depth]]))
            hidden = self.model(
                torch.arange(last + BLOCK)[None], noise_embedding=block, target_hidden=features[:, :last]
            )
            blocks.append(self.model.compute_logits(hidden[0, 1:], self.target.lm_head))
        return torch.stack(blocks)

    def accepted_in_its_own_loop(self, prompt, tokens):
        """It is given a block more to write, since it cuts its block short near the end, and so guesses otherwise."""
        with mock.patch.object(dflash.model, "_cuda_time", return_value=0):
            run = dflash.model.dflash_generate(
                self.model, self.target, torch.tensor([prompt]), tokens + self.depth, None, return_stats=True
            )
        lengths = run.acceptance_lengths
        needed = [length - 1 for done, length in enumerate(lengths) if 1 + sum(lengths[:done]) < tokens]
        return run.output_ids[0, len(prompt) :][:tokens].tolist(), needed

    def save(self, folder):
        self.model.save_pretrained(folder)
        return folder
