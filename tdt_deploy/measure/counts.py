"""The figures of an engine that have no noise."""

from dataclasses import dataclass

from tdt_deploy.manifest import read_graph, read_plan
from tdt_deploy.runners.open import kind_of, split_engine


@dataclass(frozen=True)
class Counts:
    """Each is None where the file does not say."""

    multiply_adds: int | None = None  # of the network, for one frame
    nodes: int | None = None  # of a graph
    layers: int | None = None  # of a plan
    bytes: int | None = None


def count_engine(engine: str) -> Counts:
    path, nodes, manifest = split_engine(engine)[1], None, None
    if kind_of(path) == "graph":
        graph, manifest = read_graph(path)
        nodes = len(graph.graph.node)
    elif kind_of(path) == "plan":
        manifest = read_plan(path)[1]
    return Counts(
        manifest.network.multiply_adds if manifest and manifest.network else None,
        nodes,
        manifest.plan.layers if manifest and manifest.plan else None,
        path.stat().st_size if path.is_file() else None,
    )
