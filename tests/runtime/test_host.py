import pytest

from dflash_jax.runtime import host


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/slurm/job/step", {"slurm/job/memory.max": 2**36, "slurm/job/step/memory.max": "max"}),
        ("0::/", {"memory.max": 2**36}),
        ("5:cpu:/\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 2**36}),
    ],
)
def test_a_job_has_no_more_than_its_limit(tmp_path, monkeypatch, membership, limits):
    for name, text in (limits | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host, "_GROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: type("", (), {"available": 2**40}))
    assert 2**35 < host.available_bytes() < 2**36
