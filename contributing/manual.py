"""What `make docs` needs beyond mkdocs.yml: the pages outside `docs/`, and what docstrings do not say."""

from pathlib import Path
from typing import Any

import griffe
import msgspec
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from callboard import Limits
from callboard.actors.metrics import Metrics
from callboard.engine.settings import EngineArguments
from callboard.protocols import CacheStatus, Status

ROOT = Path(__file__).parent.parent
PAGES = (
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "LICENSE",
    "contributing/*.md",
    "docs/**/*.*",
    "examples/*.*",
)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Lays the site out as the repository is, so that the same links work in both."""
    theme = [each for each in files if each.src_dir != config.docs_dir]
    paths = [str(path.relative_to(ROOT)) for pattern in PAGES for path in ROOT.glob(pattern)]
    return Files([*theme, *(File(path, str(ROOT), config.site_dir, False) for path in paths)])


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Puts the table of metrics in the place of its comment."""
    status = Status(phase="idle", slots=[], queue=0, paused=0, cache=CacheStatus())
    rows = [
        f"| `{each.name}{'_total' * (each.type == 'counter')}` | {each.type} | {each.documentation} |"
        for each in Metrics(lambda: status, lambda: 0).registry.collect()
        if not each.name.endswith("_created")
    ]
    return markdown.replace(
        "<!-- metrics -->", "\n".join(["| Metric | Type | Meaning |", "|---|---|---|", *rows])
    )


class Declarations(griffe.Extension):
    """Shows `Engine`'s arguments and the meaning of each limit, which are declared where the flags read them."""

    def on_package(self, *, pkg: griffe.Module, **kwargs: Any) -> None:
        arguments = pkg["engine.settings._Model"].members | pkg["engine.settings.EngineArguments"].members
        pkg["local.Engine.__init__"].parameters = griffe.Parameters(
            griffe.Parameter("self"),
            *(
                griffe.Parameter(
                    name,
                    annotation=_without_notes(each.annotation),
                    default=repr(getattr(EngineArguments(), name)),
                    kind=griffe.ParameterKind["positional_or_keyword" if name == "model" else "keyword_only"],
                )
                for name, each in arguments.items()
            ),
        )
        for field in msgspec.structs.fields(Limits):
            limit = pkg[f"protocols.limits.Limits.{field.name}"]
            limit.docstring = griffe.Docstring(field.type.__metadata__[0].description, parent=limit)
            limit.annotation = _without_notes(limit.annotation)


def _without_notes(annotation: Any) -> Any:
    return annotation.slice.elements[0] if str(annotation).startswith("Annotated[") else annotation
