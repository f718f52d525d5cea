"""Fit a config to the hosts: how many each model takes, and what was found on them. Pure."""

import functools
from collections.abc import Sequence
from pathlib import Path

from tidegate.controller.config import entries, references
from tidegate.controller.config.entries import Document
from tidegate.controller.config.loading import parse_config
from tidegate.controller.config.schema import Config, Placement
from tidegate.controller.errors import Refusal
from tidegate.controller.processes.hosts import homes
from tidegate.controller.processes.hosts.orders import Orders
from tidegate.workers.runtimes.run_args import read_args


def spread(document: Document, count: int) -> Document:
    """Return the document with its counts of nodes, as far as they follow from the count of hosts."""
    if entries.has_models(document):
        return entries.with_each_changed(document, functools.partial(_spread_entry, count=count))
    return _spread_over_all(document, count)


def fit_to_hosts(document: Document, folder: str, orders: Orders) -> tuple[Document, str]:
    """Return a spread document and its folder, with what was found on the hosts. The operator's own values win."""
    home = orders.foreign_home
    if entries.has_models(document):
        fitted = entries.with_each_changed(document, functools.partial(_fit_entry, orders=orders))
    else:
        fitted = _fit_sole_model(document, folder, orders)
    if not home:
        return fitted, folder
    if state_dir := parse_config(document).state_dir:
        fitted["state_dir"] = homes.moved(state_dir, home, "~")
    return fitted, homes.moved(folder, home, orders.homes[0])


def stated_env(config: Config, folder: Path) -> dict[str, str]:
    """Return the operator's variables for all of a model's nodes."""
    return (read_args(config.container.args, folder).variables if config.container else {}) | config.env


def nodes_of_entry(config: Config, count: int, gpus: int) -> int:
    """Return the stated count of nodes, or else the fewest hosts with that many GPUs that hold the model's ranks."""
    ranks = config.layout.world_size
    if "nodes" in config.parallel.model_fields_set or not gpus or config.device == "cpu":
        return config.parallel.nodes
    even_counts = [nodes for nodes in range(1, count + 1) if ranks % nodes == 0]
    return next((nodes for nodes in even_counts if ranks // nodes <= gpus), even_counts[-1])


def host_named(name: str, other_names: Sequence[Sequence[str]]) -> int | None:
    """Return the index of the host that `placement` calls so. An address that several have names none."""
    indices = [index for index, names in enumerate(other_names) if name in names]
    return indices[0] if len(indices) == 1 else None


def _spread_over_all(document: Document, count: int) -> Document:
    """Give a sole model a node for each host, or divide the hosts among its replicas.

    A config that states no count of nodes takes any that divides its ranks.
    """
    config = parse_config(document)
    named = _hosts_named(count)
    nodes = max(1, count // config.replicas)
    if "nodes" in config.parallel.model_fields_set:
        nodes = config.parallel.nodes
        if count % nodes or (count > nodes and not config.is_replicated):
            raise Refusal(f"{named}, and parallel.nodes is {nodes}")
    elif count > config.replicas and count % config.replicas:
        raise Refusal(f"{named}, which {config.replicas} replicas cannot share evenly; set parallel.nodes")
    if config.placement and len(config.placement) != count:
        raise Refusal(f"{named}, and placement lists {len(config.placement)}")
    ranks = config.layout.world_size
    if ranks % nodes:
        noun = "ranks" if ranks > 1 else "rank"
        among = "them" if nodes == count else f"{nodes} of them"
        raise Refusal(f"{named}, and the layout's {ranks} {noun} cannot be shared evenly among {among}")
    return _with_nodes(document, nodes)


def _spread_entry(document: Document, count: int) -> Document:
    config = parse_config(document)
    if config.placement and "nodes" not in config.parallel.model_fields_set:
        document = _with_nodes(document, max(1, len(config.placement) // config.replicas))
    if (nodes := parse_config(document).parallel.nodes) > count:
        raise Refusal(f"{_hosts_named(count)}, and this model has {nodes} nodes")
    return document


def _fit_sole_model(document: Document, folder: str, orders: Orders) -> Document:
    config = parse_config(document)
    rest = list(config.placement or [Placement()] * len(orders.addresses))
    named = [_take(rest, address) for address in orders.stated_addresses]
    stated = [node or rest.pop(0) for node in named]
    shared = stated_env(config, Path(folder))
    nodes = []
    for index, (host_env, placement) in enumerate(zip(orders.found_env, stated, strict=True)):
        env = {name: value for name, value in host_env.items() if name not in shared}
        nodes.append(_on_host(index, env | placement.env, config, orders))
    return _with_paths_on_hosts(document, orders) | {"placement": nodes}


def _fit_entry(document: Document, orders: Orders) -> Document:
    """Its seat is chosen later, so the variables of a host's network come from that host's agent."""
    config = parse_config(document)
    document = _with_nodes(document, nodes_of_entry(config, len(orders.addresses), orders.fewest_gpus))
    if home := orders.foreign_home:
        moved = homes.moved_env(homes.host_env(config, config.env), home, orders.homes[0])
        document["env"] = _escaped(config.env | moved)
    nodes: list[Document] = []
    for at, node in enumerate(config.placement):
        if node.address is None:
            nodes.append({"env": _escaped(node.env)})
        elif (index := host_named(node.address, orders.other_names)) is not None:
            nodes.append(_on_host(index, node.env, config, orders))
        else:
            raise Refusal(f"placement[{at}]: {node.address} is none of the hosts, at {', '.join(orders.addresses)}")
    return _with_paths_on_hosts(document, orders) | {"placement": nodes}


def _on_host(index: int, env: dict[str, str], config: Config, orders: Orders) -> Document:
    """Return the entry of `placement` for that host."""
    if home := orders.foreign_home:
        env = env | homes.moved_env(homes.host_env(config, config.env | env), home, orders.homes[index])
    return {"address": orders.addresses[index], "env": _escaped(env)}


def _with_paths_on_hosts(document: Document, orders: Orders) -> Document:
    config = parse_config(document)
    if not (config.python or config.container) and config.engine in orders.found_pythons:
        document = document | {"python": orders.found_pythons[config.engine]}
    if home := orders.foreign_home:
        document = document | homes.moved_keys(parse_config(document), home)
    return document


def _take(nodes: list[Placement], address: str | None) -> Placement | None:
    for index, node in enumerate(nodes):
        if address and node.address == address:
            return nodes.pop(index)
    return None


def _with_nodes(document: Document, nodes: int) -> Document:
    return document | {"parallel": (document.get("parallel") or {}) | {"nodes": nodes}}


def _escaped(env: dict[str, str]) -> dict[str, str]:
    return {name: references.escape(value) for name, value in env.items()}


def _hosts_named(count: int) -> str:
    return f"--hosts names {count} {'hosts' if count > 1 else 'host'}"
