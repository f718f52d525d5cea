"""The replicas together, as the admin API's messages."""

import dataclasses
from collections.abc import Mapping

from tidegate.controller.admin import admin_pb2 as pb
from tidegate.controller.admin import traffic_views, views
from tidegate.controller.fleet.roster import by_model, label_of, state_of, state_of_model
from tidegate.controller.state.snapshot import Snapshot
from tidegate.workers.gateway.directions import GatewayView


def of_model(replicas: Mapping[int, Snapshot], front: Snapshot, rollout: str, asked: int | None) -> pb.Status:
    """Return the status that the model would have as a deployment of its own."""
    message = status({**replicas, 0: dataclasses.replace(replicas[0], gateway=front.gateway)}, rollout, asked)
    endpoint = front.site.endpoint if front.site else ""
    message.detail = message.detail.replace(message.endpoint, endpoint) if message.endpoint else message.detail
    message.endpoint = endpoint
    return message


def of_all_models(snapshots: Mapping[int, Snapshot], rollout: str) -> pb.Status:
    front, gateway = snapshots[0], snapshots[0].gateway or GatewayView()
    message = views.status(front)
    message.engine = message.mode = ""
    message.rollout = rollout
    message.state = views.state(state_of(snapshots))
    for name, replicas in by_model(snapshots).items():
        state, counts = state_of_model(replicas), gateway.of_model(name)
        message.models.add(
            name=name,
            state=views.state(state),
            detail=next((now.detail for now in replicas.values() if now.state == state != "ready"), ""),
            on_demand=any(now.identity.is_on_demand for now in replicas.values()),
            replicas=[_replica(index, now, gateway) for index, now in replicas.items()],
            held_requests=counts.held,
            requests=counts.requests_total,
            activity=traffic_views.activity([group for now in replicas.values() for group in now.activities()]),
        )
    if front.state != "stopping":
        serving = sum(model.state == pb.STATE_READY for model in message.models)
        place = f" at {message.endpoint}" if message.endpoint else ""
        message.detail = f"{serving} of {len(message.models)} models serving{place}"
    if activity := traffic_views.activity([group for now in snapshots.values() for group in now.activities()]):
        message.activity.CopyFrom(activity)
    for now in snapshots.values():
        message.restarts += sum(now.history.restarts.values())
        troubles = filter(None, (now.silence, *now.slow_gpus.values()))
        message.notes.extend(f"{label_of(now.identity)}: {trouble}" for trouble in troubles)
    return message


def status(snapshots: Mapping[int, Snapshot], rollout: str, asked: int | None) -> pb.Status:
    """With no replica asked for, the state and the activity are the deployment's."""
    first = snapshots[0]
    message = views.status(dataclasses.replace(snapshots[asked or 0], gateway=first.gateway))
    message.replicas.extend(_replica(number, now, first.gateway or GatewayView()) for number, now in snapshots.items())
    message.wanted_replicas = first.identity.replicas
    message.rollout = rollout
    if asked is not None or len(snapshots) == 1:
        return message
    message.state = views.state(state_of(snapshots))
    if message.state == pb.STATE_READY:
        serving = sum(now.state == "ready" for now in snapshots.values())
        message.detail = f"{serving} of {len(snapshots)} replicas serving"
        if message.endpoint:
            message.detail += f" at {message.endpoint}"
    if activity := traffic_views.activity([group for now in snapshots.values() for group in now.activities()]):
        message.activity.CopyFrom(activity)
    for number, now in snapshots.items():
        troubles = filter(None, (now.silence, *now.slow_gpus.values())) if number else ()
        message.notes.extend(f"replica {number}: {trouble}" for trouble in troubles)
    return message


def _replica(number: int, now: Snapshot, gateway: GatewayView) -> pb.Replica:
    site = now.site
    counts = gateway.of_replica(now.identity.replica)
    return pb.Replica(
        number=number,
        state=views.state(now.state),
        detail=now.detail,
        generation=now.history.generation,
        revision=now.identity.revision,
        nodes=site.addresses if site else (),
        engine_endpoint=f"http://{site.engine}" if site and site.engine else "",
        kv_tokens=min(now.kv_tokens.values(), default=0),
        restarts=sum(now.history.restarts.values()),
        running_requests=counts.running,
        sent_requests=counts.requests_total,
        activity=traffic_views.activity(now.activities()),
    )
