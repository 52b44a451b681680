"""Limits as platforms present them, read from fixture trees."""

import psutil
import pytest

from worker_killer._system import container

from ..support.container import MIB, V1_MOUNT, V2_MOUNT, V2_ROOT_MOUNT, make_v1_files, make_v2_files, write_cgroup_tree

POOL = 70  # MiB that the pool's own processes take
HEROKU = "sys/fs/cgroup/memory/memory.limit_in_bytes"
KMEM = "sys/fs/cgroup/memory/memory.kmem.usage_in_bytes"


def without(files, ending):
    return {name: text for name, text in files.items() if not name.endswith(ending)}


TREES = {
    "Docker v2": ("0::/\n", V2_ROOT_MOUNT, make_v2_files("", 512, 300, 100), (512, 312)),
    "limit on a parent": (
        "0::/pod/app\n",
        V2_ROOT_MOUNT,
        make_v2_files("pod", 400, 350) | make_v2_files("pod/app", None, 100),
        (400, 50),
    ),
    "fuller parent": (
        "0::/pod/app\n",
        V2_ROOT_MOUNT,
        make_v2_files("pod", 900, 890) | make_v2_files("pod/app", 300, 100),
        (300, 10),
    ),
    "systemd unit": (
        "0::/system.slice/a:b.service\n",
        V2_ROOT_MOUNT,
        make_v2_files("system.slice/a:b.service", 256, 56),
        (256, 200),
    ),
    "Docker v1": (
        "4:memory:/docker/abc\n",
        V1_MOUNT.format(root="/docker/abc"),
        make_v1_files("", 512, 300, 100),
        (512, 312),
    ),
    "escaped root": ("4:memory:/a b/c\n", V1_MOUNT.format(root=r"/a\040b"), make_v1_files("c", 128, 28), (128, 100)),
    "hybrid": (
        "4:cpu,memory:/app\n0::/app\n",
        V2_ROOT_MOUNT + V1_MOUNT.format(root="/"),
        make_v1_files("app", 200) | make_v2_files("app", 9),
        (200, 200),
    ),
    "Heroku": ("4:memory:/lxc/abc\n", "", {HEROKU: 512 * MIB}, (512, 512 - POOL)),
    "ECS on v1": (
        "4:memory:/ecs/a/b\n",
        V1_MOUNT.format(root="/ecs/a/b"),
        make_v1_files("", None, 112, inherited=512),
        (512, 400),
    ),
    "MemoryHigh": ("0::/a.service\n", V2_ROOT_MOUNT, make_v2_files("a.service", 900, 100, high=300), (300, 200)),
    "MemoryHigh alone": ("0::/a.service\n", V2_ROOT_MOUNT, make_v2_files("a.service", None, 100, high=300), (300, 200)),
    "MemoryHigh over MemoryMax": (
        "0::/a.service\n",
        V2_ROOT_MOUNT,
        make_v2_files("a.service", 200, 100, high=300),
        (200, 100),
    ),
    "gVisor": ("4:memory:/\n", V1_MOUNT.format(root="/"), without(make_v1_files("", 512, 300), "stat"), (512, 212)),
    "reclaimable slab": ("0::/\n", V2_ROOT_MOUNT, make_v2_files("", 1024, 1000, slab=500), (1024, 524)),
    "slab on v1": (
        "4:memory:/\n",
        V1_MOUNT.format(root="/"),
        make_v1_files("", 1024, 1000) | {KMEM: 500 * MIB},
        (1024, 524),
    ),
    "unlimited v2": ("0::/\n", V2_ROOT_MOUNT, make_v2_files("", None, 300), None),
    "unlimited v1": ("4:memory:/\n", V1_MOUNT.format(root="/"), make_v1_files("", None, 300), None),
    "unreadable": ("0::/app\n", V2_ROOT_MOUNT, {"sys/fs/cgroup/app/memory.max/directory": ""}, None),
    "another container's mount": ("0::/mine\n", V2_MOUNT.format(root="/theirs"), make_v2_files("", 64), None),
    "no cgroups": ("", "", {}, None),
}


@pytest.fixture
def space_in(tmp_path, monkeypatch):
    def space_in(*layout, declared=None):
        write_cgroup_tree(tmp_path, *layout)
        monkeypatch.setattr(container, "ROOT", tmp_path)
        return container.read_memory(declared and declared * MIB, lambda: POOL * MIB)

    return space_in


@pytest.mark.parametrize("tree", TREES)
def test_lowest_limit_is_read_from_each_cgroup_layout(space_in, tree):
    *layout, expected = TREES[tree]
    space = space_in(*layout)
    if expected:
        assert (space.limit / MIB, space.free / MIB) == expected
        assert space.source.startswith("the cgroup's ")
    else:
        assert (space.limit, space.source) == (psutil.virtual_memory().total, "the machine")


MACHINES_ROOT = make_v1_files("", None, 9000) | {"sys/fs/cgroup/memory/release_agent": ""}


@pytest.mark.parametrize(
    ("layout", "used"),
    [
        (("", "", {}), POOL),
        (("0::/\n", V2_ROOT_MOUNT, make_v2_files("", None, 300)), 300),
        (("0::/session.scope\n", V2_ROOT_MOUNT, make_v2_files("session.scope", None, 9000)), POOL),
        (("4:memory:/\n", V1_MOUNT.format(root="/"), MACHINES_ROOT), POOL),
    ],
    ids=["no cgroup", "a container with no limit", "a desktop session", "a machine's root"],
)
def test_declared_limit_is_compared_with_the_containers_usage_or_else_the_pools(space_in, layout, used):
    assert space_in(*layout, declared=512)[:3] == (512 * MIB, (512 - used) * MIB, "container_memory")


def test_declared_limit_does_not_raise_a_real_one(space_in):
    assert space_in("0::/\n", V2_ROOT_MOUNT, make_v2_files("", 256, 56), declared=512)[:2] == (256 * MIB, 200 * MIB)


def test_hidden_meminfo_falls_back_to_the_machines_size_and_the_pools_usage(space_in, monkeypatch, tmp_path):
    total = psutil.virtual_memory().total
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    space = space_in("", "", {})
    assert (space.limit, space.used) == (pytest.approx(total, rel=0.01), POOL * MIB)


@pytest.mark.parametrize(
    ("free", "growth", "nearly_full", "about_to_fill"),
    [(60, 0, False, False), (40, 0, True, False), (20, 0, True, True), (100, 10, True, False), (100, 30, True, True)],
)
def test_growth_makes_a_container_full_sooner(free, growth, nearly_full, about_to_fill):
    space = container.ContainerMemory(1000, free, growth=growth)
    assert (space.is_nearly_full, space.is_about_to_fill) == (nearly_full, about_to_fill)


def test_shortage_on_the_node_limits_only_what_is_available(space_in, monkeypatch):
    node = psutil.virtual_memory()._replace(total=16384 * MIB, available=1024 * MIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: node)
    space = space_in("0::/\n", V2_ROOT_MOUNT, make_v2_files("", 8192, 100))
    assert (space.used, space.available) == (100 * MIB, 1024 * MIB)


@pytest.mark.parametrize("memory_max", [900, None])
def test_memory_high_is_not_the_hard_limit(space_in, memory_max):
    space = space_in("0::/\n", V2_ROOT_MOUNT, make_v2_files("", memory_max, 310, high=300))
    assert (space.limit, space.is_about_to_fill) == (300 * MIB, True)
    assert space.use_hard_limit().limit == (900 * MIB if memory_max else psutil.virtual_memory().total)


@pytest.mark.parametrize(
    ("node_slab", "buffers", "expected"), [(4000, 0, 50), (10, 0, 200), (4000, 60, 110), (4000, 150, 210)]
)
def test_v1_kernel_memory_counts_where_it_cannot_be_a_cache(space_in, node_slab, buffers, expected):
    files = {KMEM: 160 * MIB, "proc/meminfo": f"MemTotal: 1 kB\nSReclaimable:  {node_slab * 1024} kB\n"}
    space_in("4:memory:/\n", V1_MOUNT.format(root="/"), make_v1_files("", 512, 210) | files)
    assert container.read_memory(buffer_size=buffers * MIB).used == expected * MIB
