"""Compiling for another operating system."""

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import te
from tensorkiln.runtime import container
from tensorkiln.runtime.os import host, loader
from tensorkiln.runtime.os.systems import ANDROID, HOST, LINUX, MACOS, WINDOWS
from tensorkiln.target.machines import resolve_variants
from tensorkiln.tools.cli import main
from tests.support import networks

COMPILERS_OWN = {"memcpy", "memset", "memmove"}
POSIX = {"posix_memalign", "free", "sched_yield", "pthread_create"} | {
    *("pthread_mutex_init", "pthread_mutex_lock", "pthread_mutex_unlock"),
    *("pthread_cond_init", "pthread_cond_wait", "pthread_cond_broadcast"),
}
STACKS = {"pthread_attr_init", "pthread_attr_setstacksize", "pthread_attr_destroy"}
KERNEL = {"clock_gettime", "getpid", "syscall"}
IMPORTS = {
    LINUX: POSIX | KERNEL,
    ANDROID: POSIX | STACKS | KERNEL,
    MACOS: POSIX | STACKS | {"clock_gettime_nsec_np", "pthread_main_np", "bzero"},
    WINDOWS: {
        *("_aligned_malloc", "_aligned_free", "__chkstk", "CreateThread", "CloseHandle"),
        *("InitializeSRWLock", "AcquireSRWLockExclusive", "ReleaseSRWLockExclusive"),
        *("InitializeConditionVariable", "SleepConditionVariableSRW", "WakeAllConditionVariable"),
        *("SwitchToThread", "GetCurrentThreadId", "GetTickCount64"),
        *("QueryPerformanceCounter", "QueryPerformanceFrequency"),
    },
}
OTHERS = [system for system in IMPORTS if system != HOST]


def dense():
    text = "(float[n,32] x) => (float[n,16] y) { p = MatMul(x, w) y = Softmax(p) }"
    return networks.parse(text, **networks.weights(w=(32, 16)))


@pytest.mark.parametrize("system", OTHERS)
def test_a_file_for_another_system_links_and_is_refused_here(system, tmp_path, monkeypatch):
    target = resolve_variants(None, system)[-1].name
    model = kiln.compile(dense(), target=target, system=system.lower())
    model.save(tmp_path / "m.kiln")
    artifact = container.load(tmp_path / "m.kiln", verify=True)
    assert artifact.system == system
    for image in (artifact.pool_code, artifact.variants[0].code):
        assert set() < set(image.imports) <= IMPORTS[system] | COMPILERS_OWN

    monkeypatch.setattr(loader.system, "map_code", None)
    refusal = f'for {system} on {target}, .*\\({HOST} on .* with the system "{HOST.lower()}"'
    with pytest.raises(kiln.ArtifactError, match=f"m.kiln.*{refusal}"):
        kiln.load(tmp_path / "m.kiln")
    with pytest.raises(kiln.ArtifactError, match=refusal):
        model(np.ones((1, 32), "f"))


def test_the_default_targets_of_another_system_run_on_any_of_its_machines():
    expected = {
        WINDOWS: ["x86-64-v2", "x86-64-v3", "x86-64-v4"],
        MACOS: ["aarch64-dotprod"],
        ANDROID: ["aarch64", "aarch64-dotprod"],
    }
    for system in expected.keys() - {HOST}:
        assert [x.name for x in resolve_variants(None, system)] == expected[system]
    assert resolve_variants(None, HOST.lower()) == resolve_variants(None)


def test_the_cache_keeps_systems_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path))
    target = host.levels()[0]
    for system in 2 * (LINUX, ANDROID):
        artifact = kiln.compile(dense(), target=target, system=system)._artifact
        assert artifact.system == system
        assert ("pthread_attr_init" in artifact.pool_code.imports) == (system == ANDROID)
    assert len(list(tmp_path.glob("*/*.kiln"))) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"system": "ios"}, 'unknown system "ios"; use one of linux, windows, macos, android'),
        ({"system": 3}, "unknown system"),
        ({"system": "macos", "target": "x86-64-v3"}, "macOS on x86_64; give a target of aarch64"),
        ({"system": "windows", "target": ["aarch64"]}, "Windows on aarch64"),
        ({"target": "x86_64-pc-windows"}, "give the system on its own"),
    ],
)
def test_what_cannot_be_is_refused(options, message):
    x = te.placeholder((4,), name="x")
    with pytest.raises(kiln.UnsupportedError, match=message):
        kiln.build([x], te.compute((4,), lambda i: x[i] + 1), **options)


def test_the_command_line_takes_a_system(tmp_path, capsys):
    source, saved = tmp_path / "net.onnx", tmp_path / "net.kiln"
    source.write_bytes(dense().SerializeToString())
    with pytest.raises(SystemExit, match="0"):
        main(["compile", str(source), "-o", str(saved), "--system", "macos"])
    assert "Compiled for macOS on aarch64-dotprod." in capsys.readouterr().out
    with pytest.raises(SystemExit, match="1"):
        main(["export", str(saved), "-o", str(tmp_path / "out"), "--system", "linux"])
    assert "for macOS, not for Linux" in " ".join(capsys.readouterr().err.split())
