"""Refuses to build from a checkout whose links were turned into text files."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class RequireLinks(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        for name in ("kernels", "corpus", "sampler"):
            if not Path(self.root, "src", "draftgram", name).is_dir():
                raise RuntimeError(
                    f"src/draftgram/{name} must be a link to the top-level {name}/ folder; "
                    "clone again with `git clone -c core.symlinks=true`"
                )
