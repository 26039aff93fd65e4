"""Compares the stand-in headers of Foundation and Metal with the API that Apple publishes.

The wheel mlx-metal carries Apple's metal-cpp, which has each class's selectors with their types,
and the constants. PyObjC's metadata, which is read from Apple's SDK, has the C functions.
"""

import re
import sys
import zipfile

from support import builds

from .compiler import CLANG, HERE

WHEELS = ["mlx-metal==0.32.5", "pyobjc-framework-Metal==13.1", "pyobjc-framework-Cocoa==13.1"]

# Foundation's oldest methods, which neither source lists.
UNLISTED = {"NSObject new", "NSObject dealloc", "NSArray firstObject"}
SYNONYMS = {"BOOL": "bool", "instancetype": "id", "_Class*": "id"}
ENCODINGS = {"NSUInteger": "Q"}


def download():
    """Returns the wheels' headers and metadata as one text."""
    folder = builds.CACHE / f"apple-{builds.digest(WHEELS)}"
    with builds.locked(folder):
        if len(list(folder.glob("*.whl"))) < len(WHEELS):
            builds.run(
                *(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:"),
                *("--platform", "macosx_14_0_arm64", "--python-version", "3.12"),
                *("--dest", folder, *WHEELS),
            )
    wanted = re.compile(r"(.*/metal_cpp/(Metal|Foundation)/.*hpp|(Metal|Foundation)/_metadata.py)")
    texts = []
    for path in folder.glob("*.whl"):
        with zipfile.ZipFile(path) as wheel:
            texts += [wheel.read(n).decode() for n in wheel.namelist() if wanted.fullmatch(n)]
    return "\n".join(texts)


def plain_type(text):
    """Normalizes a type, so that `id<MTLBuffer>` and `const MTL::Buffer*` compare equal."""
    if "^" in text:
        return "block"
    text = re.sub(r"\b(const|class|__strong|__autoreleasing)\b|::|\s", "", text)
    text = re.sub(r"^id<(\w+)>", r"\1*", text)
    text = re.sub(r"^(MTL|NS)", "", text)  # metal-cpp omits the prefix inside its namespace
    return SYNONYMS.get(text, text)


class Published:
    def __init__(self, text):
        self.text = text
        self.parents = dict(re.findall(r"class (\w+) : public NS::\w+<\w+, (\w+)>", text))
        selectors = dict(re.findall(r'DEF_SEL\((\w+),\s*"([^"]+)"', text))
        definition = (
            r"^_(?:MTL|NS)_INLINE (.+?) ((?:MTL|NS)::\w+)::\w+\((.*)\)(?: const)?\n"
            r"\{\n.*_PRIVATE_SEL\((\w+)\)"
        )
        self.methods = {}
        for result, owner, parameters, selector in re.findall(definition, text, re.MULTILINE):
            parameters = re.sub(r"\(\^\w*\)\(.*?\)", "^ block", parameters)
            types = [result, *re.findall(r"([^,]+?)\w+(?:,|$)", parameters)]
            key = owner.replace("::", ""), selectors.get(selector)
            self.methods.setdefault(key, []).append([plain_type(kind) for kind in types])

    def signatures(self, owner, selector):
        """Apple's signatures of a method, each as [result type, parameter types...]."""
        if found := self.methods.get((owner, selector)):
            return found
        parent = self.parents.get(owner.removeprefix("MTL"))
        return self.signatures(f"MTL{parent}", selector) if parent else []

    def has_c_string_method(self, owner, selector):
        entry = rf'b"{owner}",\s*b"{selector}",\s*\{{\s*"arguments": \{{\s*2: \{{[^}}]*"\^t"'
        return bool(re.search(entry, self.text))

    def function(self, name):
        """A C function's Objective-C type encoding, and whether the caller owns its result."""
        entry = re.search(rf'"{name}": \(\s*b"([^"]*)"([^)]*)\)', self.text)
        return entry and (entry[1], '"already_retained": True' in entry[2])

    def constant(self, enum, name):
        """The enum's underlying type, and the constant's value."""
        pattern = rf"_MTL_(?:ENUM|OPTIONS)\(([\w:]+), {enum.removeprefix('MTL')}\) \{{([^}}]*)"
        base, body = re.search(pattern, self.text).groups()
        value = re.search(rf"\b{name.removeprefix('MTL')} = (\d+),", body)
        return value and (plain_type(base), int(value[1]))


def declarations(header):
    """Clang's AST dump of each top-level declaration."""
    dump = builds.run(
        *(CLANG, "-x", "objective-c++", "-fblocks", "-fobjc-arc", "-fobjc-runtime=objfw"),
        *("-I", HERE / "include", "-w"),
        *("-fsyntax-only", "-Xclang", "-ast-dump", "-"),  # the JSON dump crashes on protocols
        input=header,
    )
    return re.split(r"\n(?=[|`]-)", dump)


def compare(header, published):
    """Maps each method, function and constant in the header to its mismatch, or to None."""
    found = {}
    for declaration in declarations(header):
        if owner := re.match(r"..ObjC(?:Protocol|Interface)Decl .* ((?:MTL|NS)\w+)\n", declaration):
            for method in declaration.split("ObjCMethodDecl")[1:]:
                selector, result = re.search(r" [-+] (\S+) '([^']*)'", method).groups()
                types = [result, *re.findall(r"ParmVarDecl [^']*'([^']*)'", method)]
                found[f"{owner[1]} {selector}"] = _check_method(
                    published, owner[1], selector, types
                )
        elif enum := re.match(r"..EnumDecl .* (MTL\w+) '(\w+)'", declaration):
            constants = r"(?s)EnumConstantDecl [^']* (\w+) '.*?value: Int (\d+)"
            for name, value in re.findall(constants, declaration):
                ours = plain_type(enum[2]), int(value)
                found[name] = _differ(ours, published.constant(enum[1], name))
        elif "LinkageSpecDecl" in declaration.partition("\n")[0]:
            functions = r"FunctionDecl .* ((?:MTL|NS)\w+) '(.*?) ?\(\)(.*)'"
            for name, result, attributes in re.findall(functions, declaration):
                encoding = "@" if result.endswith(("*", ">")) else ENCODINGS.get(result, result)
                ours = encoding, "ns_returns_retained" in attributes
                found[name] = _differ(ours, published.function(name))
    return {name: problem for name, problem in found.items() if name not in UNLISTED}


def _check_method(published, owner, selector, types):
    types = [plain_type(kind) for kind in types]
    signatures = published.signatures(owner, selector)
    if published.has_c_string_method(owner, selector):
        signatures = [*signatures, ["id", "char*"]]
    return None if types in signatures else _differ(types, signatures)


def _differ(ours, theirs):
    if not theirs:
        return "Apple has no such name"
    return None if ours == theirs else f"{ours}, but Apple has {theirs}"
