"""Builds the guest from Debian's packages and this Python. Nothing is installed on the host, and no root is needed."""

import compileall
import fcntl
import hashlib
import lzma
import re
import shutil
import struct
import subprocess
import sys
import sysconfig
from compression import zstd
from pathlib import Path

PROJECT = Path(__file__).parents[2]
CACHE = PROJECT / ".kernel-cache"
KERNEL_PACKAGE = "linux-image-6.12-cloud-amd64"
CGROUP_V1_KERNEL_PACKAGE = "linux-image-cloud-amd64"  # 6.1, as Debian builds 6.12 without v1's memory controller
SYSTEM_PACKAGES = ("busybox-static", "systemd", "util-linux", "libgcc-s1")
PYTHON_PACKAGES = ("psutil", "gunicorn", "uvicorn")
MODULES = ("libnvdimm", "nd_btt", "nd_pmem", "nd_e820")
PYTHON = Path(sys._base_executable).resolve()
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
SITE_PACKAGES = STANDARD_LIBRARY / "site-packages"
# The root file system is a region of the guest's RAM. With a virtio disk, the instruction-counting clock jumps.
RAM_MIB, DISK_OFFSET_MIB, DISK_MIB = 2048, 512, 768

INITRAMFS_SCRIPT = f"""#!/busybox sh
/busybox mkdir -p /dev /root
/busybox mount -t devtmpfs dev /dev
for module in {" ".join(MODULES)}; do [ -e /$module.ko ] && /busybox insmod /$module.ko; done
until [ -e /dev/pmem0 ]; do /busybox sleep 0.1; done
/busybox mount -t ext4 /dev/pmem0 /root
/busybox mount --move /dev /root/dev
exec /busybox switch_root /root $GUEST_INIT
"""


def run_command(*argv, **options):
    return subprocess.run(list(map(str, argv)), check=True, stdout=subprocess.PIPE, **options).stdout


def join_root(root, path):
    return root / Path(path).relative_to("/")


def build_guest(kernel_package):
    """Return the base root directory, and the directory with `kernel` and `initramfs`. Both are cached."""
    digest = hashlib.sha256(Path(__file__).read_bytes() + f"{PYTHON} {sys.version}".encode()).hexdigest()[:12]
    base = CACHE / f"base-{digest}"
    CACHE.mkdir(exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (base / "complete").exists():
            print("building the guest", flush=True)
            for outdated in CACHE.glob("base-*"):
                shutil.rmtree(outdated)
            _unpack_system(base)
            _copy_python(base / "root")
            (base / "complete").touch()
        if not (base / kernel_package / "initramfs").exists():  # which is written last
            _build_kernel(kernel_package, base / kernel_package, base / "root/bin/busybox")
    return base / "root", base / kernel_package


def _run_apt(program, *arguments, **options):
    """Run an apt program with its own lists and no installed packages, so that it resolves every dependency."""
    settings = {"State::Lists": CACHE / "apt/lists", "State::status": "/dev/null", "Cache": CACHE / "apt"}
    flags = [f"-oDir::{name}={path}" for name, path in settings.items()]
    return run_command(program, *flags, "-oDebug::NoLocking=1", "-oAPT::Sandbox::User=root", *arguments, **options)


def _unpack_system(base):
    root, archives = base / "root", base / "archives"
    for directory in (CACHE / "apt/lists/partial", archives / "partial"):
        directory.mkdir(parents=True, exist_ok=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    _run_apt("apt-get", "update", "-qq")
    download_options = ("-qqy", "--download-only", "--no-install-recommends", f"-oDir::Cache::archives={archives}")
    _run_apt("apt-get", "install", *download_options, *SYSTEM_PACKAGES)
    for archive in archives.glob("*.deb"):
        contents = run_command("dpkg-deb", "--fsys-tarfile", archive)
        run_command("tar", "-xC", root, "--keep-directory-symlink", "--exclude=./usr/share", input=contents)
    shutil.rmtree(archives)
    for name in ("dev", "proc", "sys", "run", "tmp", "srv/shop"):
        (root / name).mkdir(parents=True, exist_ok=True)
    for name in ("sh", "ip"):
        (root / "bin" / name).unlink(missing_ok=True)
        (root / "bin" / name).symlink_to("busybox")
    (root / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\nshop:x:1000:1000::/srv/shop:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\nshop:x:1000:\n")
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    (root / "etc/machine-id").write_text("1" * 32 + "\n")


def _copy_python(root):
    """Copy this interpreter, its shared libraries and PYTHON_PACKAGES to the same paths under `root`."""
    ignore = shutil.ignore_patterns("site-packages", "test", "idlelib", "config-*", "__pycache__", "_tkinter*")
    shutil.copytree(STANDARD_LIBRARY, join_root(root, STANDARD_LIBRARY), ignore=ignore)
    extensions = join_root(root, STANDARD_LIBRARY).glob("lib-dynload/*.so")
    libraries = run_command("ldd", PYTHON, *(Path("/", path.relative_to(root)) for path in extensions), text=True)
    for path in {PYTHON, *re.findall(r"=> (/\S+)", libraries)}:
        target = join_root(root, Path(path).parent.resolve()) / Path(path).name
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
    site_packages = join_root(root, SITE_PACKAGES)
    run_command(PYTHON, "-m", "pip", "install", "-qq", "--no-compile", "--target", site_packages, *PYTHON_PACKAGES)
    for directory in (site_packages, join_root(root, STANDARD_LIBRARY)):
        compileall.compile_dir(directory, quiet=2, stripdir=root, prependdir="/")
    scripts = root / "srv/shop/venv/bin"  # where examples/shop.service expects them
    scripts.mkdir(parents=True)
    for name, module in (("worker-killer", "worker_killer._cli"), ("uvicorn", "uvicorn.main")):
        (scripts / name).write_text(f"#!{PYTHON}\nfrom {module} import main\nraise SystemExit(main())\n")
        (scripts / name).chmod(0o755)


def _build_kernel(package, directory, busybox):
    unpacked, staging = directory / "unpacked", directory / "staging"
    shutil.rmtree(directory, ignore_errors=True)
    staging.mkdir(parents=True)
    versioned_package = re.search(r"Depends: (linux-image-\S+)", _run_apt("apt-cache", "depends", package, text=True))[
        1
    ]
    _run_apt("apt-get", "download", "-qq", versioned_package, cwd=directory)
    (archive,) = directory.glob("*.deb")
    run_command("dpkg-deb", "-x", archive, unpacked)
    (directory / "kernel").write_bytes(_decompress_kernel(next(unpacked.glob("boot/vmlinuz-*")).read_bytes()))
    for name in MODULES:
        for path in unpacked.rglob(f"{name}.ko*"):
            content = path.read_bytes()
            (staging / f"{name}.ko").write_bytes(lzma.decompress(content) if path.suffix == ".xz" else content)
    shutil.copy(busybox, staging)
    (staging / "init").write_text(INITRAMFS_SCRIPT)
    (staging / "init").chmod(0o755)
    names = "\n".join(path.name for path in staging.iterdir()).encode()
    initramfs = run_command("cpio", "--quiet", "-oH", "newc", input=names, cwd=staging)
    archive.unlink()
    shutil.rmtree(unpacked)
    (directory / "initramfs").write_bytes(initramfs)


def _decompress_kernel(image):
    """Return the ELF file in the bzImage `image`. An LZ4 image is returned as it is, as the guest unpacks that fast."""
    offset, length = struct.unpack_from("<II", image, 0x248)
    payload = image[(image[0x1F1] + 1) * 512 + offset :][:length]
    if payload.startswith(b"\x02\x21\x4c\x18"):
        return image
    decompressor = lzma.LZMADecompressor() if payload.startswith(b"\xfd7zXZ") else zstd.ZstdDecompressor()
    return decompressor.decompress(payload)


def build_ram_image(base_root, directory):
    """Return a file in `directory` with the guest's initial RAM: the base system and the project's working tree."""
    root, image = directory / "root", directory / "ram"
    run_command("cp", "-al", base_root, root)
    site_packages, ignore = join_root(root, SITE_PACKAGES), shutil.ignore_patterns("__pycache__")
    for name in ("worker_killer", "tests/kernel", "tests/support"):
        shutil.copytree(PROJECT / name, site_packages / name, ignore=ignore)
    for name in ("_worker_killer_startup.py", "worker_killer.start"):
        shutil.copy(PROJECT / name, site_packages)
    shutil.copytree(PROJECT / "examples", root / "examples", ignore=ignore)
    shutil.copytree(PROJECT / "tests/kernel/units", root / "etc/systemd/system", dirs_exist_ok=True)
    compileall.compile_dir(site_packages, quiet=1, stripdir=root, prependdir="/")
    (root / "guest").write_text(f"#!/bin/sh\nexec {PYTHON} -m tests.kernel.guest\n")
    (root / "guest").chmod(0o755)
    with image.open("wb") as file:
        file.truncate(RAM_MIB << 20)
    layout = f"offset={DISK_OFFSET_MIB << 20},nodiscard"
    run_command("mkfs.ext4", "-qF", "-b4096", "-O^has_journal", "-E", layout, "-d", root, image, f"{DISK_MIB}M")
    shutil.rmtree(root)
    return image
