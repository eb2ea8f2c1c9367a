"""Builds the kernels into the wheel, so that no compiler is needed where it is installed."""

import os
import platform
import shutil
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

sys.path.insert(0, str(Path(__file__).parents[1]))
from specgui.backends.cpu import compiler


class Kernels(BuildHookInterface[Any]):
    def dependencies(self) -> list[str]:
        """zig is 400 MB, so it is fetched only where there is no other compiler, and only for the build."""
        return [] if compiler.find_compiler() else [compiler.ZIG]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        if version != "editable":
            self._build(Path(self._folder.name))
            if not Path(self._folder.name, compiler.library_name("portable")).is_file():
                return  # a wheel of pure Python, which builds its kernels on first use or does without
            place = compiler.SHIPPED.relative_to(self.root) / compiler.sources_digest()
            build_data["force_include"][self._folder.name] = place.as_posix()
            build_data.update(pure_python=False, tag=f"py3-none-{platform_tag()}")
        elif compiler.find_compiler() == compiler.zig():  # a checkout with a lasting compiler builds what it needs
            self._build(Path(self._folder.name))
            shutil.rmtree(compiler.SHIPPED, ignore_errors=True)
            shutil.copytree(self._folder.name, compiler.SHIPPED / compiler.sources_digest())

    def _build(self, folder: Path) -> None:
        def build(path: str) -> None:
            try:
                compiler.compile_path(path, folder / compiler.library_name(path), compiler.library_flags())
            except compiler.KernelsUnavailableError as error:  # an old compiler may not know the newest extensions
                self.app.display_warning(str(error))

        build(compiler.PROBE)  # first and alone, since zig then builds its own libraries
        with ThreadPoolExecutor(os.cpu_count()) as builders:
            list(builders.map(build, compiler.paths_for(compiler.architecture())))


def platform_tag() -> str:
    """The kernels use only the C library, so they run with this one's version or a later."""
    if sys.platform == "darwin":
        return f"macosx_{compiler.OLDEST_MACOS.replace('.', '_')}_{platform.machine()}"
    library, version = platform.libc_ver()
    if library == "glibc":
        return "manylinux_{}_{}_".format(*version.split(".")) + platform.machine()
    return sysconfig.get_platform().replace("-", "_").replace(".", "_")
