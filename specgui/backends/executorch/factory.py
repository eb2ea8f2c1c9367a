"""Makes the back end for a `.pte` file, whatever the other models of a server run on."""

from specgui.backends.base import Capacity, HeadBackend
from specgui.backends.executorch.backend import ExecuTorchBackend
from specgui.backends.executorch.program import Program, rehearse, require_runtime
from specgui.backends.factory import BackendFactory, HeadModel, Model
from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.formats.stored import Stored
from specgui.model.layers import Attention, Layer, Mlp
from specgui.settings import ModelOptions
from specgui.system.progress import Report

FIXED_BY_EXPORT = """backend quantize dtype cache_dtype attention compile compile_prefill rope_scale rope_alpha
    experts_per_token tensor_parallel gpu_split lora""".split()
USUAL_CONTEXT = 128  # what torchchat exports unless it is told otherwise. It does not record the length
CHUNK = 8  # each token is a pass of the program, and a reply can be stopped only between chunks


class ExecuTorchFactory(BackendFactory):
    takes_pictures = takes_drafts = False
    smaller_formats = ()

    def __init__(self, options: ModelOptions) -> None:
        require_runtime()
        given = options.model_dump(exclude_defaults=True)
        if name := next((name for name in FIXED_BY_EXPORT if given.get(name)), None):
            raise SpecguiError(f"--{name.replace('_', '-')} does not apply to a .pte file. Leave it out.")
        if options.draft not in ("auto", "none"):
            raise SpecguiError("A .pte file checks one token at a time, so a draft would not pay. Leave out --draft.")
        super().__init__(options)

    def read_config(self, stored: Stored) -> ModelConfig:
        """Only the vocabulary and the context are known, or needed."""
        rehearse(stored.paths[0])
        program = Program(stored.paths[0])
        context = program.stated_context or self.options.context or USUAL_CONTEXT
        if not (program.stated_context or self.options.context):
            self.notices.append(
                f"{stored.names[0]} does not say how long its cache is, so the context is torchchat's usual "
                f"{USUAL_CONTEXT} tokens. If it was exported with more, give that as --context."
            )
        return ModelConfig(program.vocabulary, 2, (Layer(Attention(), Mlp(1)),), 1, 1, 2, context)

    def capacity(self, context: int, cache_tokens: int) -> Capacity:
        """With one row for decoding, there are no guesses, and chats take turns."""
        return Capacity(context, context + 1, CHUNK, CHUNK, decode_rows=1)

    def memory_needed(self, model: Model) -> int:
        """The file does not tell what its cache takes."""
        return model.stored.paths[0].stat().st_size

    def check_options(self, model: Model) -> None:
        if model.capacity.context > model.config.trained_context:
            raise SpecguiError(f"{model.name} has {model.config.trained_context} positions. Lower --context.")

    def check_weights(self, model: Model) -> None:
        """The runtime has verified the program as it read the config."""

    def build(self, model: Model, report: Report) -> ExecuTorchBackend:
        report("Loading the program", None)
        return ExecuTorchBackend(Program(model.stored.paths[0]), model.config, model.capacity)

    def build_head(self, model: HeadModel, report: Report) -> HeadBackend:
        raise NotImplementedError("a program takes no draft")
