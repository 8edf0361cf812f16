"""A mesh file as triangles with their colours and opacity. A feature that we do not render makes the mesh bad.

trimesh reads the geometry. It drops a material or a texture that it cannot load, so those are checked here.
"""

import io
import json
import os
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
from PIL import Image

from trainkit.errors import UserError, blame, one_line
from trainkit.store.files import digest

UP_AXES = {".glb": "y", ".gltf": "y", ".obj": "y", ".ply": "z", ".stl": "z"}  # by the format's rule or custom
TO_Z_UP = {"x": [[0, 1, 0], [0, 0, 1], [1, 0, 0]], "y": [[1, 0, 0], [0, 0, -1], [0, 1, 0]], "z": np.eye(3)}
RADIUS = 0.9  # of the sphere that a mesh is scaled to fit, which leaves a view's border empty
WHITE = (1.0, 1.0, 1.0, 1.0)
REPEAT = 10497  # glTF's default way to wrap a texture
# glTF's extensions that change only how a surface reflects light, which our plain shading leaves out.
OF_LIGHTING = (
    r"KHR_(lights_punctual|materials_(unlit|specular|ior|clearcoat|sheen|emissive_strength|pbrSpecularGlossiness))"
)


class Part(NamedTuple):
    """A surface of one material. Its colour and opacity are the product of all that it has."""

    mesh: Any
    factor: Any = WHITE  # RGBA in [0, 1]; None for a part without colours
    corners: np.ndarray | None = None  # (faces, 3, 4): RGBA at each face's corners
    uv: np.ndarray | None = None  # (vertices, 2)
    texture: Image.Image | None = None  # RGBA
    cutoff: float | None = 0.0  # it is opaque from this alpha on, and else absent. None blends it


class Solid(NamedTuple):
    mesh: Any  # all the parts' faces, centred and scaled, with z up
    parts: list[Part]
    is_linear: bool  # whether its colours, other than those of textures, are linear as glTF's are, and not sRGB
    paint: np.ndarray  # for parts with no colours. It is random, as a model that saw only grey would ignore a photo's
    files: dict[str, int]  # the checksum of each file that it was read from, by its path from the mesh's folder

    @property
    def shape(self) -> str:
        """The same for a mesh in any format, whichever axis is up, unless its textures differ."""
        extents = np.sort(self.mesh.extents)
        centres = self.mesh.triangles_center
        spreads = np.sort(np.average(centres**2, axis=0, weights=self.mesh.area_faces + 1e-12))
        colours = sorted(part.texture.resize((2, 2)).tobytes() for part in self.parts if part.texture)
        return digest(np.round([*extents, *spreads, self.mesh.area], 4).tolist(), repr(colours))


class _Files:
    """Reads the files that a mesh names, as trimesh's resolvers do, and notes their checksums."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checksums: dict[str, int] = {}

    def __getitem__(self, name: str) -> bytes:
        path = self.find(name)
        if path is None:
            raise UserError(f"{name} is missing")
        content = path.read_bytes()
        self.checksums[os.path.relpath(path, self.folder)] = zlib.crc32(content)
        return content

    get = __getitem__

    def find(self, name: str) -> Path | None:
        """Windows writes backslashes, ignores case, and may give the whole path on the exporting machine."""
        name = name.strip('"').replace("\\", "/")
        for each in (name, unquote(name)):
            parts = each.split("/")[-1:] if re.match(r"/|\w:", each) else each.split("/")
            path = self.folder
            for part in parts:
                if not os.path.exists(path / part) and path.is_dir():
                    part = next((other for other in os.listdir(path) if other.lower() == part.lower()), part)
                path /= part
            if os.path.isfile(path):
                return path
        return None

    def image(self, name: str) -> Image.Image:
        content = self[name]
        with blame(f"its texture {name} cannot be read", Exception):
            return Image.open(io.BytesIO(content)).convert("RGBA")


def read_solid(file: Path, up: str | None = None) -> Solid:
    import trimesh  # slow to import

    kind = file.suffix.lower()
    files = _Files(file.parent)
    try:
        content = file.read_bytes()
        files.checksums[file.name] = zlib.crc32(content)
        read = {".obj": _obj_parts, ".ply": _ply_parts, ".stl": _stl_parts}.get(kind, _gltf_parts)
        parts = [part for part in read(content, files) if len(part.mesh.faces)]
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each format's reader has its own ways to fail
        raise UserError(f"it cannot be read: {one_line(error)}") from error
    if not parts:
        raise UserError("it has no faces")
    if any(part.texture and part.uv is None for part in parts):
        raise UserError("it has a texture on faces without texture coordinates")

    with blame("its faces are broken", IndexError):
        corners = np.concatenate([part.mesh.vertices[part.mesh.faces] for part in parts]).reshape(-1, 3)
    if not np.isfinite(corners).all() or not np.ptp(corners, axis=0).any():
        raise UserError("its vertices are not finite, or are all in one place")
    corners = corners @ np.array(TO_Z_UP[up or UP_AXES[kind]]).T
    corners -= (corners.min(0) + corners.max(0)) / 2
    corners *= RADIUS / np.linalg.norm(corners, axis=1).max()
    mesh = trimesh.Trimesh(corners, np.arange(len(corners)).reshape(-1, 3), process=False)
    paint = np.random.default_rng(zlib.crc32(content)).uniform(0.1, 0.9, 3)
    return Solid(mesh, parts, kind in (".glb", ".gltf"), paint, files.checksums)


def _meshes(content: bytes, kind: str, **settings: Any) -> list[Any]:
    import trimesh

    scene = trimesh.load_scene(io.BytesIO(content), kind, process=False, **settings)
    return [mesh for mesh in scene.dump() if isinstance(mesh, trimesh.Trimesh)]


def _as_rgba(colours: Any) -> np.ndarray:
    """(n, 3 or 4) of floats or of any unsigned integers -> (n, 4) in [0, 1]."""
    colours = np.asarray(colours)
    if colours.dtype.kind in "ui":
        colours = colours / np.iinfo(colours.dtype).max
    return np.column_stack([colours, np.ones(len(colours))])[:, :4]


def _own_colours(mesh: Any) -> Part:
    """Those of its vertices or faces, if it has any."""
    if mesh.visual.kind == "vertex":
        return Part(mesh, corners=_as_rgba(mesh.visual.vertex_colors)[mesh.faces])
    if mesh.visual.kind == "face":
        return Part(mesh, corners=_as_rgba(mesh.visual.face_colors)[:, None].repeat(3, 1))
    return Part(mesh, factor=None)


def _stl_parts(content: bytes, files: _Files) -> list[Part]:
    return [Part(mesh, factor=None) for mesh in _meshes(content, "stl")]


def _ply_parts(content: bytes, files: _Files) -> list[Part]:
    import trimesh
    from trimesh.exchange.ply import load_ply

    header = os.fsdecode(content.partition(b"end_header")[0])
    textures = re.findall(r"(?im)^comment TextureFile (.+?)\s*$", header)
    if len(textures) > 1:
        raise UserError("it has several textures, which is not rendered for a PLY file")
    found = load_ply(io.BytesIO(content), skip_materials=not textures, fix_texture=bool(textures))
    faces = re.search(r"(?m)^element face (\d+)", header)
    if "faces" not in found or not faces:
        return []
    if len(found["faces"]) < int(faces[1]):
        raise UserError("it is cut short")
    uv = getattr(found.pop("visual", None), "uv", None)
    mesh = trimesh.Trimesh(**found, process=False)
    if textures:
        return [Part(mesh, uv=uv, texture=files.image(textures[0]))]
    return [_own_colours(mesh)]


def _obj_parts(content: bytes, files: _Files) -> list[Part]:
    """A texture wins over the vertices' colours, and those win over a material's."""
    import trimesh
    from trimesh.exchange.obj import load_obj

    text = os.fsdecode(content.removeprefix(b"\xef\xbb\xbf"))  # only names need not be ASCII, and they stay as they are
    lines = re.sub(r"(?m)^[ \t]*#.*", "", text)
    used = sorted({name.strip() for name in re.findall(r"(?m)^[ \t]*usemtl[ \t](.*)", lines)})
    materials: dict[str, dict[str, str]] = {}
    for names in re.findall(r"(?m)^[ \t]*mtllib[ \t]+(.*\S)", lines) if used else ():
        for name in [names] if files.find(names) else names.split():
            materials |= _read_mtl(name, files)
    if materials and (unknown := [name for name in used if name not in {*materials, "", "(null)", "None", "default"}]):
        raise UserError(f"its material {unknown[0]} is in none of its .mtl files")

    # trimesh gets the materials as numbers, and hands each back with the faces that use it.
    lines = re.sub(r"(?m)^[ \t]*mtllib.*", "", lines)
    lines = re.sub(r"(?m)^[ \t]*usemtl[ \t](.*)", lambda line: f"usemtl {used.index(line[1].strip())}", lines)
    numbered = {"numbers": "".join(f"newmtl {number}\n" for number in range(len(used)))}
    stream = io.BytesIO(f"mtllib numbers\n{lines}".encode("ascii", "replace"))
    parts = []
    for found in load_obj(stream, resolver=numbered).get("geometry", {}).values():  # type: ignore[arg-type]
        visual = found.pop("visual")
        number = str(getattr(getattr(visual, "material", None), "name", ""))
        material = materials.get(used[int(number)], {}) if number.isdigit() else {}
        part = _own_colours(trimesh.Trimesh(**found, process=False))
        parts.append(_with_material(part._replace(uv=getattr(visual, "uv", None)), material, files))
    return parts


def _read_mtl(name: str, files: _Files) -> dict[str, dict[str, str]]:
    """By each material's name, its statements, and the `folder` that its textures' paths start from."""
    materials: dict[str, dict[str, str]] = {}
    statements: dict[str, str] = {}
    text = os.fsdecode(files[name].removeprefix(b"\xef\xbb\xbf"))
    for key, value in re.findall(r"(?m)^[ \t]*(\w+)[ \t]+(.*\S)", text):
        if key == "newmtl":
            statements = materials[value] = {"folder": os.path.dirname(name.replace("\\", "/").strip('"'))}
        statements[key.lower()] = value
    if not materials:
        raise UserError(f"{name} has no material")
    return materials


def _with_material(part: Part, material: dict[str, str], files: _Files) -> Part:
    opacity = float(material["d"].split()[-1]) if "d" in material else 1 - float(material.get("tr", 0))
    if "map_kd" in material:
        texture, scale, offset = _mtl_texture(material["map_kd"], material["folder"], files)
        if material.get("map_d", material["map_kd"]) != material["map_kd"]:
            mask = _mtl_texture(material["map_d"], material["folder"], files)[0].resize(texture.size)
            has_alpha = np.asarray(mask)[..., 3].min() < 255
            texture.putalpha(mask.getchannel("A") if has_alpha else mask.convert("L"))
        elif "map_d" not in material:
            texture.putalpha(255)
        uv = None if part.uv is None else part.uv[:, :2] * scale + offset
        return Part(part.mesh, (1, 1, 1, opacity), uv=uv, texture=texture, cutoff=None)
    if "map_d" in material:
        raise UserError("it has a map_d without a map_Kd, which is not rendered")
    if part.corners is not None:
        return part._replace(factor=(1, 1, 1, opacity), cutoff=None)
    if "kd" in material:
        colour = np.broadcast_to(np.array(material["kd"].split()[:3], float), 3)
        return Part(part.mesh, (*np.round(colour * 255) / 255, opacity), cutoff=None)
    if material and material.keys() <= {"newmtl", "folder"}:
        raise UserError(f"its material {material['newmtl']} is empty")
    return part


def _mtl_texture(statement: str, folder: str, files: _Files) -> tuple[Image.Image, np.ndarray, np.ndarray]:
    """The image, and the scale and the offset of its coordinates, from the options before its name."""
    settings = {"s": np.ones(2), "o": np.zeros(2)}
    while option := re.match(r"-(\w+)((?:\s+(?:-?[\d.]+(?:e-?\d+)?|on|off)(?=\s))*)\s+", statement):
        name, values = option[1], option[2].split()
        if name in settings:
            settings[name][: len(values)] = np.array(values[:2], float)
        elif name not in ("blendu", "blendv", "bm", "boost", "texres") and values not in (["off"], ["0", "1"]):
            raise UserError(f"its texture has the option -{name}, which is not rendered")
        statement = statement[option.end() :]
    beside_mtl = f"{folder or '.'}/{statement}"
    return files.image(beside_mtl if folder and files.find(beside_mtl) else statement), settings["s"], settings["o"]


def _gltf_parts(content: bytes, files: _Files) -> list[Part]:
    is_binary = content.startswith(b"glTF")
    header = json.loads(content[20 : 20 + int.from_bytes(content[12:16], "little")] if is_binary else content)
    if feature := _unrendered_feature(header):
        raise UserError(f"it uses {feature}, which is not rendered")
    for entry in (*header.get("buffers", ()), *header.get("images", ())):
        if not entry.get("uri", "data:").startswith("data:"):
            files[entry["uri"]]  # it must be there

    # Each material is named by its number, so that the header can say what trimesh should have found.
    materials = header.get("materials", [])
    for number, material in enumerate(materials):
        material["name"] = str(number)
    text = json.dumps(header).encode()
    if is_binary:
        text += b" " * (-len(text) % 4)
        rest = content[20 + int.from_bytes(content[12:16], "little") :]
        lengths = [length.to_bytes(4, "little") for length in (20 + len(text) + len(rest), len(text))]
        text = b"".join([content[:8], *lengths, b"JSON", text, rest])

    parts = []
    for mesh in _meshes(text, "glb" if is_binary else "gltf", resolver=files):
        if mesh.visual.kind == "texture":
            parts.append(_gltf_part(mesh, materials[int(mesh.visual.material.name)], header))
        else:
            parts.append(_own_colours(mesh))
    return parts


def _colour_texture(material: dict[str, Any]) -> dict[str, Any] | None:
    older = material.get("extensions", {}).get("KHR_materials_pbrSpecularGlossiness", {})
    return older.get("diffuseTexture") or material.get("pbrMetallicRoughness", {}).get("baseColorTexture")


def _unrendered_feature(header: dict[str, Any]) -> str | None:
    meshes = header.get("meshes", [])
    primitives = [primitive for mesh in meshes for primitive in mesh["primitives"]]
    textures = list(filter(None, map(_colour_texture, header.get("materials", []))))
    uv_types = {
        header["accessors"][each["attributes"]["TEXCOORD_0"]]["componentType"]
        for each in primitives
        if textures and "TEXCOORD_0" in each["attributes"]
    }
    extensions = [*header.get("extensionsRequired", ())]
    extensions += [name for name in header.get("extensionsUsed", ()) if re.search("transmission|instancing", name)]
    features = {name: not re.fullmatch(OF_LIGHTING, name) for name in extensions} | {
        "KHR_texture_transform": any("KHR_texture_transform" in each.get("extensions", ()) for each in textures),
        "a second set of texture coordinates": any(each.get("texCoord", 0) for each in textures),
        "texture coordinates that are integers": bool(uv_types - {5126}),
        "a skin": any("skin" in node for node in header.get("nodes", ())),
        "morph targets": any(any(each.get("weights", ())) for each in (*meshes, *header.get("nodes", ()))),
        "a sparse accessor": any("sparse" in each for each in header.get("accessors", ())),
        "a triangle fan": any(each.get("mode") == 6 for each in primitives),
    }
    return next((name for name, is_used in features.items() if is_used), None)


def _gltf_part(mesh: Any, stated: dict[str, Any], header: dict[str, Any]) -> Part:
    """`stated` is the material as the file has it."""
    visual = mesh.visual
    factor = visual.material.baseColorFactor
    texture = visual.material.baseColorTexture
    if reference := _colour_texture(stated):
        if texture is None:
            raise UserError("one of its textures cannot be read")
        texture = texture.convert("RGBA")
        sampler = header["textures"][reference["index"]].get("sampler")
        wraps = (
            {header["samplers"][sampler].get(axis, REPEAT) for axis in ("wrapS", "wrapT")}
            if sampler is not None
            else {REPEAT}
        )
        if wraps != {REPEAT} and visual.uv is not None and np.abs(visual.uv - 0.5).max() > 0.501:
            raise UserError("it uses a texture that is clamped or mirrored beyond its edge, which is not rendered")

    corners = None
    if "color" in visual.vertex_attributes:
        corners = _as_rgba(visual.vertex_attributes["color"])[mesh.faces]
    if factor is None and texture is None and corners is None:
        return Part(mesh, factor=None)
    cutoff = {"OPAQUE": 0.0, "MASK": stated.get("alphaCutoff", 0.5), "BLEND": None}[stated.get("alphaMode", "OPAQUE")]
    return Part(mesh, WHITE if factor is None else _as_rgba([factor])[0], corners, visual.uv, texture, cutoff)


def part_colours(part: Part, faces: np.ndarray, weights: np.ndarray, solid: Solid) -> np.ndarray:
    """(n, 4) sRGB and opacity, at the barycentric `weights` of its faces."""
    from trimesh.visual.color import linear_to_srgb, uv_to_interpolated_color

    if part.factor is None:
        return np.tile([*solid.paint, 1], (len(faces), 1))
    colours = np.tile(np.array(part.factor, float), (len(faces), 1))
    if part.corners is not None:
        colours *= (weights[..., None] * part.corners[faces]).sum(1)
    if solid.is_linear:
        colours[:, :3] = linear_to_srgb(colours[:, :3].clip(0, 1))
    if part.texture and part.uv is not None:
        uv = (weights[..., None] * part.uv[part.mesh.faces[faces]]).sum(1)
        colours *= uv_to_interpolated_color(uv % 1, part.texture) / 255
    if part.cutoff is not None:
        colours[:, 3] = colours[:, 3].clip(0, 1) >= part.cutoff
    return colours
