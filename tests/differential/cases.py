"""Draws a random command, with the trees that it runs on, from a seed."""

import random
from dataclasses import dataclass, replace
from os.path import basename

from tests.trees import EARLIER, LATER, SECOND, THEN, Dir, File, HardLink, Node, Symlink, under

NAMES = ["a", "b", "c", "a.o", "b.txt", "x y"]
RULE_FILE = ".rsync-filter"
_TARGETS = ["a", "b", "a/b", "../c", "nowhere", "../../outside"]
_PATTERNS = [
    "a",
    "b",
    "c/",
    "*.o",
    "/a",
    "/b/",
    "a/b",
    "*/c",
    "**/a",
    "a/**",
    "b/***",
    "[ab]*",
    "?",
    "x y",
    "/*/a",
    "*/",
]
_BASES = ["-a"] * 7 + ["-r", "-rt", "-rlt", "-rlp", "-dlpt", "-a --no-t", "-a --no-p", "-a --no-l", "-a --no-o --no-D"]
_DELETING = ["--delete"] * 3 + [f"--delete-{when}" for when in ("before", "during", "delay", "after", "excluded")]
# From each group, one flag at most.
_GROUPS = [
    ["-c", "-I", "--size-only", "--modify-window=1"],
    ["-u"],
    ["--existing", "--ignore-existing"],
    ["--max-size=3", "--min-size=2"],
    ["-m"],
    ["-H"],
    ["-L", "-k", "--safe-links", "--copy-unsafe-links"],
    ["--force"],
    ["-b", "-b --suffix=.old", "--backup-dir=../attic"],
    ["--inplace", "--delay-updates", "--partial-dir=.partial"],
    ["-O", "-J", "-E"],
    ["--chmod=Fo-r,Dg+w", "--chmod=F600", "--chown=:0"],
    ["--link-dest=../earlier"],
    ["--remove-source-files -c"],  # psync always compares checksums before it removes a source
    ["-n"],
]
# A flag, and those with which docs/rsync.md lists a difference that no allowance can describe.
_NOT_COMPARED = [
    ("-H", "--existing"),
    ("--inplace", "--backup-dir=../attic"),
    ("--remove-source-files", "-L"),
    ("--safe-links", "-b"),
    ("--safe-links", "--backup-dir=../attic"),
]


@dataclass(frozen=True)
class Case:
    tree: dict
    flags: list[str]
    sources: list[str]
    dest: str

    @property
    def is_first_run(self):
        return not any(path.startswith("dst") for path in self.tree)

    def has(self, *prefixes):
        return any(flag.startswith(prefixes) for flag in self.flags)


def _entry(chance):
    mtime = chance.choice([THEN, THEN, THEN, THEN + SECOND, EARLIER, LATER])
    owner = chance.choice([None] * 8 + [(1234, 0), (0, 5678)])
    kind = chance.random()
    if kind < 0.35:
        return Dir(chance.choice([0o755, 0o755, 0o700]), mtime, owner)
    if kind < 0.85:
        data = chance.choice([b"", b"1", b"2", b"one", b"two", b"three"])
        return File(data, chance.choice([0o644, 0o644, 0o600, 0o755]), mtime, owner)
    return Symlink(chance.choice(_TARGETS), mtime, owner) if kind < 0.97 else Node(mtime=mtime, owner=owner)


def _tree(chance, prefix=""):
    tree = {}
    for name in chance.sample(NAMES, chance.randint(0, 3) if prefix else chance.randint(2, 5)):
        entry = tree[prefix + name] = _entry(chance)
        if isinstance(entry, Dir) and prefix.count("/") < 2:
            tree |= _tree(chance, f"{prefix}{name}/")
    return tree


def _drifted(chance, tree):
    """A copy as it might be some time later."""
    copy = {}
    for path, entry in (_tree(chance) | tree).items():
        fate, other = chance.random(), _entry(chance)
        if fate < 0.2:
            entry = other
        elif fate < 0.45 and type(other) is type(entry):
            field = chance.choice(sorted(vars(entry)))
            entry = replace(entry, **{field: getattr(other, field)})
        if fate < 0.85:
            copy[path] = entry
    whole = {}
    for path in sorted(copy):
        if "/" not in path or isinstance(whole.get(path.rpartition("/")[0]), Dir):
            whole[path] = copy[path]
    return whole


def _linked(chance, tree):
    files = [path for path, entry in tree.items() if isinstance(entry, File) and RULE_FILE not in path]
    if len(files) < 3 or chance.random() < 0.5:
        return tree
    first, *others = chance.sample(files, chance.randint(2, 3))
    return tree | dict.fromkeys(others, HardLink(first))


def _rule(chance, kinds):
    return f"{chance.choice(kinds)} {chance.choice(_PATTERNS)}"


def _unobstructed(tree, flags):
    """Under --ignore-existing rsync takes a file or symlink for the directory that it stands in the way of, and fails
    or writes through it. psync leaves it alone, so such trees are not drawn."""
    if "--ignore-existing" not in flags:
        return tree
    kinds = (Dir, Symlink) if {"-L", "-k", "--copy-unsafe-links"} & set(flags) else Dir
    names = {basename(path) for path, e in tree.items() if path.startswith(("src/", "more/")) and isinstance(e, kinds)}
    gone = {p for p, e in tree.items() if p.startswith("dst/") and basename(p) in names and not isinstance(e, Dir)}
    return {path: e for path, e in tree.items() if path not in gone and getattr(e, "to", None) not in gone}


def draw(seed):
    chance = random.Random(seed)
    flags = chance.choice(_BASES).split()
    flags += [chance.choice(_DELETING)] * (chance.random() < 0.5)
    for group in _GROUPS:
        flags += chance.choice(group).split() * (chance.random() < 0.13)
    if chance.random() < 0.4:
        kinds = ["-"] * 5 + ["+", "+", "H", "S", "P", "R", "-p", "-!"]
        flags += [f"--filter={_rule(chance, kinds)}" for _ in range(chance.randint(1, 3))]

    source = _tree(chance)
    if chance.random() < 0.12:
        flags.append("-F")
        for folder in ("", *(f"{path}/" for path, entry in source.items() if isinstance(entry, Dir))):
            if chance.random() < 0.5:
                source[folder + RULE_FILE] = File(f"{_rule(chance, '--+')}\n{_rule(chance, '-')}\n".encode())
    rule_files = {path: entry for path, entry in source.items() if RULE_FILE in path}
    dest, earlier = (_linked(chance, _drifted(chance, source)) for _ in range(2))
    # Where the ends' rule files differ, psync protects more than rsync does.
    dest = {path: entry for path, entry in dest.items() if RULE_FILE not in path}
    dest |= {
        path: e
        for path, e in rule_files.items()
        if "/" not in path or isinstance(dest.get(path.rpartition("/")[0]), Dir)
    }

    tree = under("src", _linked(chance, source)) | {"outside/a": File()}
    sources, top, shape = ["src/"], "dst", chance.random()
    picked = chance.sample(sorted(source), chance.randint(1, 2))
    if shape < 0.1:
        sources, top = ["src"], "dst/src"
    elif shape < 0.2:
        sources = [f"src/./{path}" for path in picked]
        flags += ["-R"] + ["--no-implied-dirs"] * (chance.random() < 0.2)
    elif shape < 0.28:
        sources = [f"src/{path}" for path in picked]
    elif shape < 0.36:
        tree["list"] = File("".join(f"{path}\n" for path in sorted(picked)).encode())
        flags += ["--files-from={}/list"] + ["-r"] * (chance.random() < 0.5)
    elif shape < 0.42:
        sources.append("more/")
        tree |= under("more", _tree(chance))
    if chance.random() < (0.3 if "--link-dest=../earlier" in flags else 0.92):
        tree |= {top: Dir(mtime=chance.choice([THEN, EARLIER]))} | under(top, dest)
    if "--link-dest=../earlier" in flags:
        tree |= {"earlier": Dir()} | under(top.replace("dst", "earlier"), earlier)
    for dropped, *together in _NOT_COMPARED:
        if all(flag in flags for flag in together):
            flags = [flag for flag in flags if flag != dropped]
    if "-b" in flags:  # psync keeps old backups even under --delete-excluded
        flags = ["--delete" if flag == "--delete-excluded" else flag for flag in flags]
    if "--link-dest=../earlier" in flags:  # the two cases that docs/rsync.md lists for it
        flags = [flag for flag in flags if flag != "--remove-source-files"] + ["-p"]
    return Case(_unobstructed(tree, flags), flags, sources, "dst/")
