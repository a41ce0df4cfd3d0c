"""The doctor's report, for people."""

from collections.abc import Iterator, Mapping
from typing import Any

from engine.cli.terminal import columns

Report = Mapping[str, Any]


def render(report: Report) -> str:
    versions = ", ".join(f"{name} {number}" for name, number in report["versions"].items())
    sections = [
        f"Versions\n  {versions}",
        "Host\n" + columns(list(_host(report["host"], report["environment"]))),
        "Plugins\n" + columns([_plugin(plugin) for plugin in report["plugins"]]),
        "Platforms\n" + columns([row for p in report["platforms"] for row in _platform(p)]),
    ]
    if report["selected"]:
        sections.append(f"Selected: {report['selected']} ({report['reason']})")
    if workers := [_worker(*each) for each in enumerate(report["workers"])]:
        sections.append("Workers\n" + columns(workers))
    if model := report["model"]:
        sections.append(f"Model {model['name']}\n" + columns(list(_model(model))))
    if report["error"]:
        sections.append(f"The engine would not start. {report['error']}")
    return "\n\n".join(sections)


def _host(host: Report, environment: Report) -> Iterator[list[str]]:
    yield ["system", host["system"]]
    yield ["cores", f"{host['allowed_cores']} allowed of {host['cores']}"]
    yield ["memory", f"{_size(host['available_bytes'])} available of {_size(host['memory_bytes'])}"]
    if limit := host["address_space_bytes"]:
        yield ["ulimit -v", _size(limit)]
    for name, value in environment.items():
        yield ["variable", f"{name}={value!r}"]


def _worker(rank: int, worker: Report) -> list[str]:
    bound = {"CPUs": worker["cores"], "NUMA nodes": worker["memory_nodes"]}
    parts = [f"{title} {','.join(map(str, own))}" for title, own in bound.items() if own]
    return [f"rank {rank}", "; ".join([worker["device"], *parts])]


def _plugin(plugin: Report) -> list[str]:
    provided = [
        f"{title}: {', '.join(plugin[key])}"
        for key, title in (
            ("platforms", "platforms"),
            ("attention_backends", "attention"),
            ("models", "models"),
        )
        if plugin[key]
    ]
    state = "broken" if plugin["fault"] else "; ".join(provided)
    return [plugin["name"], f"{plugin['distribution']} {plugin['version']}", state]


def _platform(platform: Report) -> Iterator[list[str]]:
    lines = platform["reason"].splitlines() or [""]
    if platform["remedy"]:
        lines += f"Remedy: {platform['remedy']}".splitlines()
    if platform["on_request"] and platform["status"] == "absent":
        lines.append(f"It runs if asked for: --platform {platform['name']}")
    for index, device in enumerate(platform["devices"]):
        memory = _size(device["memory_bytes"]) if device["memory_bytes"] else ""
        facts = ", ".join(filter(None, (device["name"], memory, device["uuid"])))
        lines.append(f"Device {index}: {facts}")
        if details := device["details"]:
            lines.append("  " + ", ".join(_detail(key, value) for key, value in details.items()))
    lines += [f"Hint: {hint}" for hint in platform["hints"]]
    yield [platform["name"], platform["status"], lines[0]]
    yield from (["", "", line] for line in lines[1:])


def _detail(key: str, value: object) -> str:
    if key.endswith("_bytes"):
        key, value = key.removesuffix("_bytes"), _size(value) if isinstance(value, int) else value
    if isinstance(value, list):
        value = " ".join(map(str, value)) or None
    return f"{key.replace('_', ' ')}: {'none' if value is None else value}"


def _model(model: Report) -> Iterator[list[str]]:
    from engine.models.builder.parts import describe_tier

    yield ["code", describe_tier(model["tier"], model["untraced"])]
    yield ["dtype", model["dtype"]]
    yield ["weights", f"{model['weight_format']}, about {_size(model['weight_bytes'])}"]
    yield ["kernels", model["kernels"]]
    for layers in model["attention"]:
        chosen = f"{layers['backend']}, in blocks of {layers['block_size']} tokens"
        yield ["attention", f"{layers['kind']}: {chosen}"]
        yield from (["", f"  not {name}: {why}"] for name, why in layers["refusals"].items())
    yield ["native ops", ", ".join(model["native_ops"]) or "none"]
    yield ["decomposed ops", ", ".join(model["decomposed_ops"]) or "none"]
    yield ["reference ops", ", ".join(model["reference_ops"]) or "none"]
    held, context = _size(model["kv_bytes_per_request"]), model["max_model_len"]
    yield ["KV cache", f"{held} for one request of {context:,} tokens"]
    yield ["fits", f"{'yes' if model['fits'] else 'no'}: {_size(model['free_bytes'])} is free"]
    if speed := model["speed"]:
        about = "at most" if model["tier"] == "python" else "about"
        decode, prefill = (_roughly(speed[key]) for key in ("decode", "prefill"))
        yield ["speed", f"{about} {decode} tokens a second for one reply, {prefill} for a prompt"]
    if replies := model["replies"]:
        yield ["reasoning", _one_line(replies["reasoning"] or "none")]
        yield ["content", _one_line(replies["content"] or "plain text")]
        count = "several" if replies["parallel_calls"] else "one"
        yield ["tool calls", f"{replies['tool_format']} format, {count} a turn"]
        yield ["", _one_line(replies["call"])]


def _roughly(number: float) -> str:
    return f"{float(f'{number:.2g}'):,.10g}"


def _one_line(markup: str) -> str:
    return markup.replace("\n", "\\n")


def _size(count: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count} bytes"
