"""Run Python that a model wrote, in milliseconds, without trusting it.

    >>> with Sandbox(timeout=2.0) as box:
    ...     box.run("x = 6; x * 7")
    ...     box.run("x")
    Result(status='ok', output='42\\n')
    Result(status='error', output="NameError: name 'x' is not defined (line 1: x)")

It teaches two things. Speed comes from forking: a warm *worker* imports sympy once, and each call
is a short-lived *child* of it, so no call sees anything of an earlier one. Safety comes from the
kernel: Python cannot fence itself in (numpy alone reads any file), so Landlock limits what a child
can read and seccomp what else it can ask for.

It is not a virtual machine: it does not stop a kernel exploit, or a program learning a path's
existence and size.
"""

import ast
import builtins
import ctypes
import gc
import importlib.util
import json
import math
import os
import random
import re
import resource
import signal
import socket
import struct
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn

if TYPE_CHECKING:
    from concurrent.futures import Future

__all__ = ["Result", "Sandbox", "SandboxError"]

_PACKAGES = ("mpmath", "numpy", "scipy", "sympy")
_MODULES = """
    __future__ abc array bisect calendar cmath collections copy dataclasses datetime decimal enum
    fractions functools heapq itertools json math numbers operator pprint random re statistics
    string sys textwrap time typing warnings
""".split()
_SCIPY = "integrate interpolate linalg optimize signal sparse spatial special stats".split()
_IMPORTS = sorted([*_PACKAGES, *_MODULES])
# A model often imports these in its first program alone, so they need no import.
_USUAL = {"itertools": "itertools", "math": "math", "np": "numpy", "sp": "sympy", "sympy": "sympy"}
_PLOTTING = ("matplotlib", "matplotlib.pyplot", "matplotlib.patches", "mpl_toolkits.mplot3d")
_GRACE = 10  # seconds on the wall clock that even the shortest timeout allows
_PATIENCE = 60  # seconds of silence after which a worker counts as dead
_LONGEST = 86400  # a longer timeout is cut to this many seconds, which every timer can hold
_OVERSLEPT = 124  # the exit code of a program that asked to sleep for longer than its timeout
_FORK, _KILL = b"f", b"k"  # the two requests that a worker serves, in turn


class Result(NamedTuple):
    """How a program ended, and what it printed. A failure's last line says what went wrong."""

    status: Literal["ok", "error", "timeout"]
    output: str


class SandboxError(RuntimeError):
    """The sandbox itself is broken.

    Passed off as a program's error, this would teach the model to avoid the tool.
    """


class Sandbox:
    """Runs `workers` programs at once (one a core, up to 8).

    Each gets `timeout` seconds of CPU time, `memory_mb` megabytes and `max_output` bytes of output.
    `imports` names modules that it may use besides the usual ones, such as ["networkx"].
    """

    def __init__(
        self,
        timeout: float = 2.0,
        *,
        workers: int | None = None,
        memory_mb: int = 1024,
        max_output: int = 4096,
        imports: Iterable[str] = (),
    ) -> None:
        # Not at the top: its fork hooks would slow every child.
        from concurrent.futures import ThreadPoolExecutor

        # A smaller max_output would cut an error's line.
        if not (0 < timeout < math.inf and memory_mb >= 64 and max_output >= 2048):
            raise ValueError("Sandbox needs 0 < timeout < inf, memory_mb >= 64, max_output >= 2048")
        self._imports = _installed(imports)
        self._dependencies = _dependencies(self._imports)
        if workers is None:
            workers = min(8, os.cpu_count() or 1)
        self._timeout = float(min(timeout, _LONGEST))
        self._memory_mb = int(memory_mb)
        self._max_output = max_output
        self._threads = ThreadPoolExecutor(workers)
        self._idle: dict[tuple[str, ...], list[_Worker]] = {}  # by what they have preloaded
        self._missing: bytes | None = None  # the layers that this machine lacks
        self._started: dict[str, Future[Result]] = {}  # begun by `start`, and not yet collected
        self._closed = False

        try:
            check = self.run("6 * 7")
            if check.status == "error":
                raise SandboxError(f"the sandbox cannot run even 6 * 7: {check.output}")
        except SandboxError:
            self.close()
            raise
        missing = (self._missing or b"").decode().strip()
        if missing:
            message = f"Not enforced by the sandbox on this machine: {missing}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def start(self, code: str) -> None:
        """Begin a program in the background. The next run of the same text collects its result."""
        self._started[code] = self._claim(code)

    def run(self, code: str) -> Result:
        """Run one program from a clean slate. Its last expression is printed, as in a notebook."""
        return self.run_batch([code])[0]

    def run_batch(self, codes: list[str]) -> list[Result]:
        """Run programs in parallel and return their results in order."""
        if isinstance(codes, str):
            raise TypeError("run_batch takes a list of programs; use run for one")
        calls = [self._claim(code) for code in codes]
        try:
            return [call.result() for call in calls]
        finally:
            for call in calls:
                call.cancel()  # after a Ctrl-C or a fault, those that still wait need not run

    def close(self) -> None:
        """Wait for the running calls, then end every worker."""
        self._closed = True
        self._threads.shutdown(cancel_futures=True)
        for idle in self._idle.values():
            while idle:
                idle.pop().stop()

    def __enter__(self) -> "Sandbox":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _claim(self, code: str) -> "Future[Result]":
        """Take over the call that `start` began for this program, or begin one."""
        if self._closed:
            raise SandboxError("the sandbox is closed")
        return self._started.pop(code, None) or self._threads.submit(self._dispatch, code)

    def _preload_for(self, code: str) -> tuple[str, ...]:
        """What this program's worker imports: only what is needed, as a small one forks fast."""
        words = {_USUAL.get(word, word) for word in re.findall(r"\w+", code)}
        if words.isdisjoint(_PACKAGES) and not self._imports:
            return ()
        preload = _IMPORTS + self._dependencies
        if words & {"scipy", "lambdify"}:  # sympy's lambdify imports scipy.special
            preload += [f"scipy.{name}" for name in _SCIPY]
        return tuple(preload)

    def _dispatch(self, code: str, retry: bool = False) -> Result:
        """Run a program on an idle worker or a new one. If the worker fails, try once more."""
        preload = self._preload_for(code)
        idle = self._idle.setdefault(preload, [])
        worker = None
        if not retry:
            with suppress(IndexError):  # pop is atomic; looking first would race with other threads
                worker = idle.pop()
        try:
            worker = worker or _Worker(preload, self._imports, self._memory_mb, self._timeout)
            result = self._call(worker.control, code)
        except OSError as error:
            if worker:
                worker.stop()
            if retry:
                raise SandboxError(f"the sandbox's worker failed: {error}") from error
            return self._dispatch(code, retry=True)  # safe, because a program has no side effects
        idle.append(worker)
        return result

    def _call(self, control: socket.socket, code: str) -> Result:
        """Talk to the child directly: what the worker never holds cannot reach a later fork."""
        control.sendall(_FORK)
        fault, descriptors, _, _ = socket.recv_fds(control, bufsize=8192, maxfds=1)
        if not descriptors:
            raise ConnectionError(fault.decode() or "its process died")
        with socket.socket(fileno=descriptors[0]) as child:
            child.settimeout(_PATIENCE)
            missing = _receive(child)  # sent before the program exists, so it cannot be forged
            if self._missing not in (None, missing):
                layers = missing.decode().strip()
                raise OSError(f"the layers changed in mid-run; now missing: {layers}")
            self._missing = missing
            child.sendall(code.encode(errors="replace"))
            child.shutdown(socket.SHUT_WR)
            # This ends a program that blocks. It is wide, so that a busy machine does not reach it.
            wall_limit = _GRACE + 20 * self._timeout
            output = _collect(child, wall_limit, self._max_output)
        control.sendall(_KILL)
        exit_code, cpu_seconds = json.loads(_receive(control))

        # The kernel's count has the last word, so catching the timer's signal gains nothing.
        overran = cpu_seconds > self._timeout or exit_code in (-signal.SIGPROF, _OVERSLEPT)
        if overran or output is None:  # partial output would depend on the machine's speed
            reason = f"TimeoutError: the program ran for more than {self._timeout:g} seconds"
            return Result("timeout", reason)
        if exit_code == 0:
            return Result("ok", output)
        # A child that could still explain itself did so after a NUL.
        printed, explained, reason = output.rpartition("\0")
        if not explained:
            printed = output
            reason = f"Crash: the program ended abruptly (exit code {exit_code})"
        return Result("error", f"{printed.rstrip()}\n{reason}".removeprefix("\n"))


class _Worker:
    """The trainer's handle on a worker.

    A worker is a new interpreter, since a fork would inherit CUDA, answers and secrets.
    """

    def __init__(
        self, preload: Iterable[str], extras: Iterable[str], memory_mb: int, timeout: float
    ) -> None:
        env = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "PYTHONSAFEPATH": "1"}
        env["PYTHONINTMAXSTRDIGITS"] = "0"  # print integers of any length: time is limited anyway
        for name in ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE"):
            if name in os.environ:
                env[name] = os.environ[name]  # to find the same packages
        for library in ("OMP", "OPENBLAS", "MKL"):
            env[f"{library}_NUM_THREADS"] = "1"  # a child cannot start threads
        # An extra import may lie where only the trainer looks: beside its script, say.
        folders = [os.path.abspath(entry) for entry in sys.path] if extras else []
        arguments = json.dumps([preload, extras, folders, memory_mb, timeout])
        self.control, theirs = socket.socketpair()
        self.control.settimeout(_PATIENCE)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, __file__, arguments],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=env,
                cwd="/",
                start_new_session=True,  # so that it does not hear the terminal's Ctrl-C
            )

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.control.close()


def _top(name: str) -> str:
    return name.partition(".")[0]


def _installed(imports: Iterable[str]) -> tuple[str, ...]:
    """Check the extra imports now, so that a typo does not become every program's error."""
    if isinstance(imports, str):
        raise TypeError(f"imports takes a list of names, such as [{imports!r}]")
    names = tuple(imports)
    for name in names:
        spec = None
        with suppress(ImportError, AttributeError, ValueError):  # no such parent, or not a name
            spec = importlib.util.find_spec(name)
        if spec is None:
            raise ValueError(f"the sandbox cannot allow {name!r}: no such module is installed")
    return names


def _dependencies(imports: tuple[str, ...]) -> list[str]:
    """The modules that these declare they need. One imported late would be behind the locks."""
    packages = {_top(name) for name in imports} - sys.stdlib_module_names
    if not packages:
        return []
    from importlib import metadata  # not at the top: it is large, and workers have no use for it

    providers = metadata.packages_distributions()  # {"dateutil": ["python-dateutil"], ...}
    waiting: list[str] = []
    for package in packages:
        waiting += providers.get(package, [])
    needed = set()
    while waiting:
        with suppress(metadata.PackageNotFoundError):
            project = metadata.distribution(waiting.pop())
            if project.name in needed:
                continue
            needed.add(project.name)
            for requirement in project.requires or []:
                if "extra ==" not in requirement:
                    waiting += re.findall(r"^[\w.-]+", requirement)
    modules = [name for name in providers if needed.intersection(providers[name])]
    return sorted(name for name in modules if name.isidentifier() and not name.startswith("__"))


def _receive(peer: socket.socket) -> bytes:
    message = peer.recv(1024)
    if not message:
        raise ConnectionError("its process died")
    return message


def _collect(child: socket.socket, seconds: float, limit: int) -> str | None:
    """Read until the child ends, or return None at the deadline.

    A long output keeps its start and its end, where the answer is.
    """
    deadline = time.monotonic() + seconds
    half = limit // 2
    kept = bytearray()
    gap = b""
    while True:
        left = deadline - time.monotonic()
        if left <= 0:
            return None
        child.settimeout(left)
        try:
            chunk = child.recv(65536)
        except TimeoutError:
            return None
        if not chunk:
            break
        kept += chunk
        excess = len(kept) - limit
        if excess > 0:
            del kept[half : half + excess]
            gap = b"\n[... output cut ...]\n"
    text = (kept[:half] + gap + kept[half:]).decode(errors="replace")
    return re.sub(r" at 0x[0-9a-f]{6,}>", " at 0x...>", text)  # addresses differ from run to run


# The worker and its children. Nothing below runs in the trainer's process.


def _serve(
    preload: list[str], extras: list[str], folders: list[str], memory_mb: int, timeout: float
) -> None:
    """Fork a child at each request. At the next, kill it, reap it and report how it ended."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit codes are lost
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # the CPU timer's signal ends a child...
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPROF])  # ...once it has read its program
    control = socket.socket(fileno=0)
    sys.path += folders
    packages = _warm_up(preload, extras)
    missing = _confine_worker(packages, memory_mb)
    fault = _try_late_imports(packages)
    rules = _seccomp_rules()
    gc.freeze()  # or a child's first collection would touch, and so copy, every page
    with suppress(ConnectionError):
        while control.recv(1):
            if fault:
                control.sendall(fault.encode(errors="replace"))
                return
            ours, theirs = socket.socketpair()
            pid = os.fork()
            if pid == 0:
                _child(ours.fileno(), theirs.fileno(), rules, missing, timeout)
            try:
                with ours, theirs:
                    socket.send_fds(control, [_FORK], [theirs.fileno()])
                control.recv(1)
            finally:
                os.kill(pid, signal.SIGKILL)
                _, status, usage = os.wait4(pid, 0)
            exit_code = os.waitstatus_to_exitcode(status)
            cpu_seconds = usage.ru_utime + usage.ru_stime
            control.sendall(json.dumps([exit_code, cpu_seconds]).encode())


def _warm_up(preload: list[str], extras: list[str]) -> list[Path]:
    """Import and seed all that the children will share, and return where it lies."""
    at_start = set(sys.modules)
    for name in preload:
        with suppress(ModuleNotFoundError):  # sympy and the rest are optional
            importlib.import_module(name)
    for name in extras:
        importlib.import_module(name)
        _IMPORTS.append(_top(name))
    sys.stdout.flush()  # or each child would repeat what an import printed
    if "numpy" in sys.modules:
        importlib.import_module("numpy.random").seed(0)
    if "sympy" in sys.modules:
        _warm_up_sympy(sys.modules["sympy"])

    places: list[str] = []
    # These count even if they are not loaded, so that the first worker can check them.
    for spec in filter(None, map(importlib.util.find_spec, _PACKAGES)):
        places += spec.submodule_search_locations or []
    for name in (sys.modules.keys() - at_start).union(extras):
        attributes = getattr(sys.modules[name], "__dict__", {})  # without waking a lazy module
        file = attributes.get("__file__")
        # Any folder can be imported as a package with no file, so those count only if asked for.
        if file or name in extras:
            places += attributes.get("__path__") or [file]  # not the folder around a lone module
    return [Path(place) for place in places if place]


def _try_late_imports(packages: list[Path]) -> str:
    """Check that imports still work behind Landlock. If they do not, say why."""
    try:
        importlib.import_module("colorsys")  # nothing has loaded it yet
        for package in packages:
            source = package / "__init__.py"
            if source.is_file() and not source.is_symlink():  # a link may lead out of the folder
                source.read_bytes()
    except (ImportError, PermissionError) as error:
        return (
            f"programs cannot import ({error}). Landlock's rules fail on some file systems, "
            "such as WSL2's /mnt/c. Keep Python and its .venv on Linux's own disk."
        )
    return ""


def _warm_up_sympy(sympy: Any) -> None:
    """sympy imports and caches much on first use. Pay for that once."""
    with suppress(AttributeError):  # internals: a generator of its own, and a random base for ids
        sympy.core.random.seed(0)
        sympy.Dummy._base_dummy_index = 10**6
    x, y = sympy.symbols("x y")
    problems = [[x + 2 * y - 3, x - y], sympy.Eq(x**2 / 2, 1), sympy.Eq(x / 3 + 1, 2 * x), x - 0.5]
    for problem in problems:
        solution = sympy.solve(problem)
        simplified = sympy.simplify(sympy.sqrt(8) / x + sympy.sin(x))
        str([solution, simplified])


def _child(channel: int, other_end: int, rules: bytes, missing: str, timeout: float) -> NoReturn:
    """Lock the door, say so, and only then read the program."""
    exit_code = 1
    try:
        _limit_time(timeout)
        os.dup2(1, 2)  # stderr goes nowhere, as the worker's stdout does
        os.dup2(channel, 1)
        os.dup2(channel, 0)  # this closes the worker's socket
        os.close(channel)
        os.close(other_end)
        missing += _confine_child(rules)
        os.write(1, missing.encode() + b"\n")
        code = sys.stdin.buffer.read().decode()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
        exit_code = _execute(code)
        sys.stdout.flush()
    finally:
        os._exit(exit_code)  # never return into the worker's loop


def _limit_time(timeout: float) -> None:
    """Count CPU time and sleep. Unlike the wall clock, neither grows on a busy machine."""
    signal.setitimer(signal.ITIMER_PROF, timeout)
    whole_seconds = math.ceil(timeout) + 1  # then comes SIGKILL, which no program can catch
    resource.setrlimit(resource.RLIMIT_CPU, (whole_seconds, whole_seconds))
    real_sleep = time.sleep
    slept = 0.0

    def sleep(seconds: float, /) -> None:
        nonlocal slept
        if slept + seconds > timeout:
            os._exit(_OVERSLEPT)  # now, to spare the wait for the wall limit
        real_sleep(seconds)
        slept += seconds

    time.sleep = sleep  # type: ignore[assignment]


def _execute(code: str) -> int:
    """Run a program as a notebook runs a cell, and return its exit code."""
    names = dict(vars(builtins), __import__=_import)
    for name in ("open", "input", "breakpoint", "help"):
        names.pop(name, None)
    for name, module in _USUAL.items():
        if module in sys.modules:
            names[name] = sys.modules[module]
    scope = {"__name__": "__main__", "__builtins__": names}
    random.seed(0)  # here, because a fork reseeds it
    try:
        tree = ast.parse(code, "<program>")
        last = None
        if tree.body and isinstance(tree.body[-1], ast.Expr):
            last = ast.Expression(tree.body[-1].value)
            tree.body.pop()
        exec(compile(tree, "<program>", "exec"), scope)
        if last:
            value = eval(compile(last, "<program>", "eval"), scope)
            if value is not None and value is not _BLANK:
                print(value)
    except BaseException as error:
        if isinstance(error, SystemExit) and not error.code:
            return 0
        sys.stdout.flush()
        os.write(1, b"\0" + _describe(error, code).encode(errors="replace"))
        return 1
    return 0


def _describe(error: BaseException, code: str) -> str:
    """One line for the model: the error, and the deepest line of its own program, not sympy's."""
    message = str(error)
    number: int | None = None
    for frame, frame_line in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_filename == "<program>":
            number = frame_line
    if isinstance(error, SyntaxError) and error.filename == "<program>":
        message = error.msg
        number = error.lineno
    if isinstance(error, ImportError):
        message = message.partition(" (/")[0]  # a path on this machine is of no use to the model
    message = " ".join(message.split())
    text = f"{type(error).__name__}: {message[:400]}".removesuffix(": ")
    lines = re.split(r"\r\n?|\n", code)
    if number and 1 <= number <= len(lines):
        line = lines[number - 1].strip()
        text += f" (line {number}: {line[:120]})"
    return text


class _Blank:
    """Stands in for plotting. Nobody would see the plot, but the program goes on to its answer."""

    def __getattr__(self, name: str) -> "_Blank":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: object, **options: object) -> "_Blank":
        return self

    __getitem__ = __setitem__ = __call__

    def __iter__(self) -> "Iterator[_Blank]":
        return iter([self, self])  # figure, axes = plt.subplots()

    def __repr__(self) -> str:
        return "<plots are not shown>"


_BLANK = _Blank()


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    """The list of imports is a courtesy, not a boundary."""
    if name in _PLOTTING and "matplotlib" not in _IMPORTS:
        return _BLANK
    from_c = isinstance(fromlist, list)  # C code may import for the program, as strptime does
    if _top(name) not in _IMPORTS and not from_c:
        advice = "use math, sympy, numpy, itertools and the like"
        raise ImportError(f"{name} is not available in the sandbox; {advice}")
    return __import__(name, globals, locals, fromlist, level)


# The kernel's side. The names and numbers are those of Linux's headers.

_LIBC = ctypes.CDLL(None, use_errno=True)

_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38

_LANDLOCK_CREATE_RULESET = 444
_LANDLOCK_ADD_RULE = 445
_LANDLOCK_RESTRICT_SELF = 446
_LANDLOCK_RULE_PATH_BENEATH = 1
_READ_FILE = 1 << 2
_READ_DIR = 1 << 3
_EVERY_ACCESS = (1 << 13) - 1

_SECCOMP_MODE_FILTER = 2
_AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06  # BPF's operations
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_DENY = (_RETURN, 0, 0, 0x00050001)  # with EPERM
_NUMBER_AT, _ARCH_AT, _ARGUMENTS_AT = 0, 4, 16  # offsets in struct seccomp_data

# All that a child may ask for, as (x86_64, aarch64).
_SYSCALLS = [
    # read write close lseek pread64 readv writev
    ([0, 1, 3, 8, 17, 19, 20], [63, 64, 57, 62, 67, 65, 66]),
    # for imports: the stat family, getdents64 getcwd
    ([4, 5, 6, 262, 332, 217, 79], [80, 79, 291, 61, 17]),
    # mmap mprotect munmap brk mremap
    ([9, 10, 11, 12, 25], [222, 226, 215, 214, 216]),
    # rt_sigaction rt_sigprocmask rt_sigreturn futex restart_syscall
    ([13, 14, 15, 202, 219], [134, 135, 139, 98, 128]),
    # clocks and sleep
    ([35, 96, 228, 229, 230, 270], [101, 169, 113, 114, 115, 72]),
    # getpid uname gettid sched_getaffinity getrandom exit exit_group
    ([39, 63, 186, 204, 318, 60, 231], [172, 160, 178, 123, 278, 93, 94]),
]
# Allowed only to read: openat and open, each with the position of its flags among the arguments.
_OPENS = {"x86_64": [(257, 2), (2, 1)], "aarch64": [(56, 2)]}


def _kernel(function: str, *args: int | bytes) -> int:
    """Call libc's `prctl` or `syscall`."""
    if sys.platform != "linux":
        raise OSError("not Linux")
    padded = (*args, 0, 0, 0)  # unused arguments must be zero
    words = [arg if isinstance(arg, bytes) else ctypes.c_long(arg) for arg in padded]
    result = getattr(_LIBC, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), function)
    return result


def _confine_worker(packages: list[Path], memory_mb: int) -> str:
    """Set the limits that children inherit, and say which could not be set."""
    missing = ""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + memory_mb * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    except (OSError, ValueError):
        missing += "no memory limit. "
    try:
        # Die with the pool's thread that started us. Our socket may never close, because a fork
        # of the trainer (a data loader, say) can hold it open.
        _kernel("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
        _kernel("prctl", _PR_SET_NO_NEW_PRIVS, 1)  # lets any user apply Landlock and seccomp
        _landlock(packages)
    except OSError:
        missing += "no Landlock, so programs can read your files and your processes' environment. "
    return missing


def _confine_child(rules: bytes) -> str:
    """Die with the worker, and apply the seccomp filter. Say so if that cannot be done."""
    address = ctypes.cast(ctypes.c_char_p(rules), ctypes.c_void_p).value
    program = struct.pack("HP", len(rules) // 8, address)  # struct sock_fprog
    try:
        _kernel("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
        _kernel("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program)
    except OSError:
        risks = "use the network, start or signal processes and alter files"
        return f"no seccomp, so programs can {risks}. "
    return ""


def _landlock(packages: list[Path]) -> None:
    """Deny all file access but reading what imports need."""
    handled = struct.pack("Q", _EVERY_ACCESS)
    ruleset = _kernel("syscall", _LANDLOCK_CREATE_RULESET, handled, len(handled))
    stdlib = Path(os.__file__).parent
    grants = {}
    for path in _needed_by_imports(stdlib, packages):
        grants[path] = _READ_FILE | _READ_DIR if path.is_dir() else _READ_FILE
    grants[stdlib] = _READ_DIR  # names only, for it may hold site-packages
    for path, access in grants.items():
        descriptor = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", access, descriptor)
        _kernel("syscall", _LANDLOCK_ADD_RULE, ruleset, _LANDLOCK_RULE_PATH_BENEATH, rule)
        os.close(descriptor)
    _kernel("syscall", _LANDLOCK_RESTRICT_SELF, ruleset)
    os.close(ruleset)
    # A library's optional import copes with "not found", but not with "permission denied".
    for entry in list(sys.path):
        if Path(entry) != stdlib and not entry.endswith("lib-dynload"):
            sys.path.remove(entry)


def _needed_by_imports(stdlib: Path, packages: list[Path]) -> list[Path]:
    """What a child may read. That is not all of sys.path, which may hold the answers."""
    paths = [path for path in stdlib.iterdir() if not path.name.endswith("-packages")]
    for package in packages:
        paths += [package, package.with_suffix(".libs")]
    paths.append(Path("/etc/ld.so.cache"))
    loaded = Path("/proc/self/maps").read_text()
    library_folders = re.findall(r" (/.*)/[^/\n]*\.so[.\d]*$", loaded, re.MULTILINE)
    for folder in set(library_folders):
        paths += [path for path in Path(folder).glob("*.so*") if path.is_file()]
    return [path for path in paths if path.exists()]


def _seccomp_rules() -> bytes:
    """Assemble the filter.

    An instruction is (operation, how many to skip if true, how many if false, operand).
    """
    machine = os.uname().machine
    if machine not in _AUDIT_ARCH:
        return b""  # the kernel refuses an empty filter, so the layer is reported as missing
    rules = [
        (_LOAD, 0, 0, _ARCH_AT),
        (_IF_EQUAL, 1, 0, _AUDIT_ARCH[machine]),
        _DENY,  # other ABIs number their calls differently
        (_LOAD, 0, 0, _NUMBER_AT),
    ]
    for on_x86, on_arm in _SYSCALLS:
        numbers = on_x86 if machine == "x86_64" else on_arm
        for number in numbers:
            rules += [(_IF_EQUAL, 0, 1, number), _ALLOW]
    writing = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
    for number, position in _OPENS[machine]:
        rules += [
            (_IF_EQUAL, 0, 4, number),
            (_LOAD, 0, 0, _ARGUMENTS_AT + 8 * position),
            (_IF_ANY_BIT, 0, 1, writing),
            _DENY,
            _ALLOW,
        ]
    rules.append(_DENY)
    return b"".join(struct.pack("HBBI", *rule) for rule in rules)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv.pop()))
