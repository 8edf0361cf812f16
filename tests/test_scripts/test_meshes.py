"""A mesh is rendered as its format says or is bad, and objects have the guards that images have."""

import json
import random
import shutil

import numpy as np
import pytest
import trimesh
from launching import launch, refusal, results
from layouts import offered, put
from PIL import Image
from trimesh.visual import TextureVisuals
from trimesh.visual.material import PBRMaterial

import trainkit as tk
from trainkit.tasks.triplane import find_meshes, load_objects, read_solid
from trainkit.tasks.triplane.mesh_views import camera_poses, cast_view
from trainkit.tasks.triplane.solids import part_colours
from trainkit.tasks.triplane.views import ViewReading

pytest.importorskip("embreex")
TEAL = (0, 102, 153)
SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
FACES = [[0, 1, 2], [0, 2, 3]]


def write_obj(path, mtl=None, colour="", top=b""):
    vertices = "".join(f"v {x} {y} 0 {colour}\n" for x, y in SQUARE)
    library = f"mtllib {path.stem}.mtl\nusemtl lacquer é\n" if mtl else ""
    if mtl:
        put(path.with_suffix(".mtl"), top + f"newmtl lacquer é\n{mtl}\n".encode("cp1252"))
    return put(path, top + f"{library}{vertices}vt .2 .2\nf 1/1 2/1 3/1 4/1\n".encode("cp1252"))


def colour_of(file):
    solid = read_solid(file)
    return tuple((255 * part_colours(solid.parts[0], np.array([0]), np.full((1, 3), 1 / 3), solid)[0]).round())


@pytest.fixture
def textures(tmp_path):
    halves = Image.new("RGB", (16, 16), TEAL)
    halves.paste("red", (8, 0, 16, 16))
    for name in ("maps/a b.png", "models/here.png"):
        halves.save(put(tmp_path / name, ""))
    return tmp_path / "models"


@pytest.mark.parametrize(
    ("mtl", "colour", "expected"),
    [
        ("map_Kd ../maps/a b.png", "", (*TEAL, 255)),
        ("map_Kd ..\\Maps\\A B.PNG", "", (*TEAL, 255)),
        ("map_Kd C:\\Users\\Zoë\\here.png", "", (*TEAL, 255)),
        ("map_Kd -bm 0.5 -s 4 1 1 here.png", "", (255, 0, 0, 255)),
        ("Kd 0 0.4 0.6\nd 0.2", "", (*TEAL, 51)),
        ("Kd 0.8 0.8 0.8", "0 0.4 0.6", (*TEAL, 255)),
        (None, "0 0.4 0.6", (*TEAL, 255)),
    ],
)
def test_an_obj_has_its_colour_however_an_exporter_names_it(textures, mtl, colour, expected):
    assert colour_of(write_obj(textures / "m.obj", mtl, colour, top="# © Zoë\n".encode("cp1252"))) == expected


def test_a_ply_keeps_its_colours_beside_texture_coordinates(tmp_path):
    properties = [f"property float {name}" for name in "xyzst"] + [
        f"property uchar {x}" for x in ("red", "green", "blue")
    ]
    header = ["ply", "format ascii 1.0", "element vertex 3", *properties, "element face 1"]
    rows = [f"{x} {y} 0 .5 .5 0 102 153" for x, y in SQUARE[:3]]
    lines = [*header, "property list uchar int vertex_indices", "end_header", *rows, "3 0 1 2", ""]
    assert colour_of(put(tmp_path / "a.ply", "\n".join(lines))) == (*TEAL, 255)


def card(texture, uv=SQUARE, **settings):
    visual = TextureVisuals(uv, PBRMaterial(baseColorTexture=texture, **settings))
    return trimesh.Trimesh(np.pad(SQUARE, ((0, 0), (0, 1))), FACES, visual=visual, process=False)


@pytest.mark.parametrize(("mode", "share"), [("OPAQUE", 1), ("MASK", 0.5), ("BLEND", (1 + 0.2) / 2)])
def test_a_textures_alpha_acts_as_its_mode_says(tmp_path, mode, share):
    texture = Image.new("RGBA", (64, 64), (*TEAL, 255))
    texture.paste((*TEAL, 51), (0, 0, 32, 64))
    card(texture, alphaMode=mode).export(tmp_path / "a.glb")
    card(texture.convert("RGB")).export(tmp_path / "whole.glb")
    ours, whole = (cast_view(read_solid(tmp_path / name), camera_poses(2)[0], 64)[0] for name in ("a.glb", "whole.glb"))
    assert ours[..., 3].sum() / whole[..., 3].sum() == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda header: header["materials"][0]["pbrMetallicRoughness"]["baseColorTexture"].update(texCoord=1),
            "second",
        ),
        (lambda header: header.update(extensionsRequired=["KHR_draco_mesh_compression"]), "KHR_draco"),
        (lambda header: header.update(images=[{"uri": "gone.png"}]), "gone.png is missing"),
        (lambda header: header["nodes"][-1].update(skin=0), "a skin"),
    ],
)
def test_a_gltf_with_a_feature_that_is_not_rendered_is_bad(tmp_path, change, cause):
    card(Image.new("RGB", (4, 4), TEAL)).export(tmp_path / "a.gltf")
    assert colour_of(tmp_path / "a.gltf") == (*TEAL, 255)
    change(header := json.loads((tmp_path / "a.gltf").read_text()))
    with pytest.raises(tk.UserError, match=cause):
        read_solid(put(tmp_path / "a.gltf", json.dumps(header)))


@pytest.mark.parametrize("seed", range(40))
def test_one_damaged_file_leaves_a_mesh_its_colour_or_makes_it_bad(textures, seed):
    chance = random.Random(seed)
    mesh = write_obj(textures / "m.obj", "map_Kd here.png")
    file = textures / chance.choice(["m.obj", "m.mtl", "here.png"])
    content = file.read_bytes()
    way = chance.choice(["remove", "move", "cut", "cut", "encode", "header"])
    file.unlink()
    if way == "move":
        put(textures / "old" / file.name, content)
    elif way != "remove":
        changed = {
            "cut": content[: chance.randrange(len(content))],
            "encode": content.decode("latin1").encode("utf-16"),
        }
        put(file, changed.get(way, b"zz\n" + content))
    try:
        colour = colour_of(mesh)
    except tk.UserError:
        return
    assert colour == (*TEAL, 255)


def boxes(root, *names):
    for name, extents in zip(names, np.random.default_rng(0).uniform(0.2, 1, (len(names), 3)), strict=True):
        trimesh.creation.box(extents).export(put(root / name, ""))


def test_two_meshes_never_share_a_folder(tmp_path):
    boxes(tmp_path, "a.1.obj", "a_1.obj", "A_1.obj", "b.obj", "b_obj/c.obj")
    folders = [str(folder).lower() for folder in find_meshes(tmp_path, []).values()]
    assert len(set(folders)) == 5 and "b_obj" not in folders


@pytest.mark.parametrize("part", ["{}/mesh_convex_0.obj", "{}/collision/mesh.obj", "{}/mesh.stl", "{}/mesh_low.obj"])
def test_parts_stop_the_job_with_a_flag_that_leaves_the_objects(tmp_path, part):
    boxes(tmp_path, *(name.format(tool) for tool in ("saw", "axe") for name in ("{}/mesh.obj", part)))
    with pytest.raises(tk.UserError, match="parts or versions") as stop:
        find_meshes(tmp_path, [])
    condition = offered(stop.value)[0].removeprefix("--where ").strip("'")
    assert list(find_meshes(tmp_path, [condition])) == [tmp_path / "axe" / "mesh.obj", tmp_path / "saw" / "mesh.obj"]


RENDER = ["render_meshes.py", "--data", "meshes", "--views", 4, "--image-size", 16, "--output-dir", "views"]


def sizes(accelerator, folder):
    found = load_objects(accelerator, tk.DataOptions(data=str(folder)), ViewReading(), 16)
    return len(found.train), len(found.test)


@pytest.fixture(scope="module")
def furniture(tmp_path_factory):
    """Of four meshes under test/, one is a training mesh in another format, and one is in it as it was saved again."""
    root = tmp_path_factory.mktemp("furniture")
    names = [f"{kind}/{'train' if at else 'test'}/{kind}{at}.obj" for kind in ("bed", "desk") for at in range(4)]
    boxes(root / "meshes", *names)
    trimesh.load_mesh(root / "meshes" / names[1]).export(root / "meshes" / "bed" / "test" / "twin.stl")
    put(root / "meshes" / "desk" / "test" / "twin.obj", b"# again\n" + (root / "meshes" / names[5]).read_bytes())
    launch(*RENDER, cwd=root)
    return root


def test_splits_below_the_kinds_count_and_twins_are_not_scored(accelerator, furniture):
    assert sizes(accelerator, furniture / "views") == (6, 2)


def test_an_object_is_known_by_its_views_alone(accelerator, furniture, tmp_path):
    for file in shutil.copytree(furniture / "views" / "desk", tmp_path / "desk").rglob("transforms.json"):
        put(file, file.read_text().replace('"source_files"', '"other"'))
    assert sizes(accelerator, tmp_path / "desk") == (3, 1)


def test_an_unfinished_render_is_not_trained_on(accelerator, furniture, tmp_path):
    (shutil.copytree(furniture / "views", tmp_path / "views") / "results.json").unlink()
    for folder in ("views", "views/bed"):
        with pytest.raises(tk.UserError, match="has not finished"):
            sizes(accelerator, tmp_path / folder)


@pytest.mark.long
def test_a_second_render_follows_the_meshes_and_their_materials(accelerator, furniture, tmp_path):
    root = shutil.copytree(furniture, tmp_path / "copy")
    write_obj(root / "meshes" / "bed" / "train" / "rug.obj", "Kd 1 0 0")
    launch(*RENDER, cwd=root)
    write_obj(root / "meshes" / "bed" / "train" / "rug.obj", "Kd 0 0 1")
    (root / "meshes" / "bed" / "train" / "bed2.obj").unlink()
    (root / "meshes" / "bed" / "train" / "bed3.obj").rename(root / "meshes" / "bed" / "test" / "bed3.obj")
    launch(*RENDER, cwd=root)
    assert sizes(accelerator, root / "views") == (5, 3)
    red, _, blue, _ = np.asarray(Image.open(root / "views/bed/train/rug_obj/images/000.png")).sum((0, 1))
    assert red == 0 < blue
    for at in range(4):
        put(root / "meshes" / f"{at}.obj", "")
    assert "4 of 14 meshes cannot be rendered" in refusal(*RENDER, cwd=root)


@pytest.mark.long
def test_what_a_parent_was_trained_on_is_never_scored(furniture, tmp_path):
    train = ["train_triplane.py", "--smoke", "--max-steps", 1, "--data"]
    launch(*train, furniture / "views", "--output-dir", tmp_path / "parent")
    tuned = ["--init-from", tmp_path / "parent", "--output-dir", tmp_path / "child"]
    assert "0 to score that the model has not seen" in refusal(*train, furniture / "views" / "bed" / "train", *tuned)
    launch(*train, furniture / "views" / "bed", *tuned)
    assert results(tmp_path / "child")["examples"] == 1
    shutil.copytree(tmp_path / "parent" / "model", tmp_path / "copy")
    assert "--unseen-data" in refusal(*train, furniture / "views" / "bed", "--init-from", tmp_path / "copy")
