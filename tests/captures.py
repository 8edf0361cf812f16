"""Scenes that are ray-traced in NumPy, apart from the project's own cameras, and written as transforms.json."""

import json

import numpy as np
from PIL import Image
from scipy.ndimage import map_coordinates
from scipy.optimize import root
from scipy.spatial.transform import Rotation

# The scene stands askew and far from the origin, as a reconstruction leaves it.
TURN = Rotation.from_euler("xyz", [70, -25, 10], degrees=True).as_matrix()
CENTRE = np.array([5.0, -2.0, 11.0])
RADIUS = 0.6
UP = TURN[:, 2]
MOTTLE = np.random.default_rng(0).random((83, 83, 83))


def poses(count, reach=np.pi, shake=0.0):
    """Camera-to-world matrices with OpenGL's axes, about 3 from the sphere and `reach` to either side."""
    random = np.random.default_rng(0)
    for azimuth in np.linspace(-reach, reach, count, endpoint=False):
        height = random.uniform(0.05, 0.6) if shake else random.uniform(-0.9, 0.9)
        back = np.array([np.cos(azimuth) * np.cos(height), np.sin(azimuth) * np.cos(height), np.sin(height)])
        right = np.array([-np.sin(azimuth), np.cos(azimuth), 0])
        axes = np.stack([right, np.cross(back, right), back], 1)
        pose = np.eye(4)
        pose[:3, :3] = TURN @ axes @ Rotation.from_rotvec(shake * random.normal(size=3)).as_matrix()
        pose[:3, 3] = CENTRE + TURN @ back * (3 + 4 * shake * random.normal())
        yield pose


def local_rays(w, h, fl_x, fl_y, cx, cy, k1=0, k2=0, p1=0, p2=0, fisheye=False):
    """(h, w, 3) with OpenGL's axes, by solving OpenCV's projection for each pixel."""

    def project(flat):
        x, y = flat.reshape(2, -1)
        if fisheye:
            x, y = np.stack([x, y]) * np.arctan(np.hypot(x, y)) / np.hypot(x, y)
        r2 = x * x + y * y
        gain = 1 + k1 * r2 + k2 * r2 * r2
        u = x * gain + 2 * p1 * x * y + p2 * (r2 + 2 * x * x)
        v = y * gain + p1 * (r2 + 2 * y * y) + 2 * p2 * x * y
        return np.concatenate([u, v])

    u, v = np.meshgrid((np.arange(w) + 0.5 - cx) / fl_x, (np.arange(h) + 0.5 - cy) / fl_y)
    seen = np.concatenate([u.ravel(), v.ravel()])
    x, y = root(lambda flat: project(flat) - seen, seen, method="df-sane", tol=1e-12).x.reshape(2, h, w)
    rays = np.stack([x, -y, -np.ones_like(x)], -1)
    return rays / np.linalg.norm(rays, axis=-1, keepdims=True)


def trace(pose, local, room=False, mottled=False):
    """RGBA of a patterned sphere, alone or on the tiled floor of a room whose walls are behind the cameras."""
    origin, rays = (pose[:3, 3] - CENTRE) @ TURN, local @ pose[:3, :3].T @ TURN
    along = -rays @ origin
    chord = RADIUS**2 - origin @ origin + along**2
    hit = chord > 0
    points = origin + (along - np.sqrt(np.abs(chord)))[..., None] * rays
    colour = 0.5 + 0.4 * np.sin(6 * points + points[..., ::-1] * 3)
    if room:
        walls = np.where(rays > 0, [4.5, 4.5, 4], [-4.5, -4.5, -RADIUS])
        far = origin + ((walls - origin) / rays).min(-1, keepdims=True) * rays
        tiles = (np.floor(far * 1.3 + 0.37).sum(-1, keepdims=True) % 2) * 0.25
        colour = np.where(hit[..., None], colour, 0.4 + 0.25 * np.sin(far + far[..., [1, 2, 0]]) + tiles)
    if mottled:  # so that features can be matched
        places = 9 * np.where(hit[..., None], 2 * points, far).transpose(2, 0, 1)
        colour = (colour * 1.8 * map_coordinates(MOTTLE, places, order=1, mode="grid-wrap")[..., None]).clip(0, 1)
    return (255 * np.dstack([colour, hit | room])).round().astype(np.uint8)


def write(folder, top, frames, name="transforms.json"):
    """`frames` are (file, the name to list it by, pose, RGBA or None, its own settings)."""
    listed = []
    for file, path, pose, pixels, own in frames:
        if pixels is not None:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).convert("RGBA" if file.endswith("png") else "RGB").save(folder / file)
        listed.append({"file_path": path, "transform_matrix": pose.tolist(), **own})
    (folder / name).write_text(json.dumps({**top, "frames": listed}))
    return folder


def phone_capture(folder, w=135, h=240, count=50, reach=0.9):
    """Portrait JPEGs from a shaking hand, on one side of the scene, as instant-ngp lists them."""
    lens = dict(w=w, h=h, fl_x=1.25 * w, fl_y=1.25 * w, cx=0.51 * w, cy=0.5 * h, k1=0.06, k2=-0.08, p1=1e-3, p2=0)
    local = local_rays(**lens)
    names = [f"images/{index:04}.jpg" for index in range(count)]
    pairs = zip(names, poses(count, reach, shake=0.06), strict=True)
    return write(folder, lens | {"aabb_scale": 4}, [(n, n, pose, trace(pose, local, True), {}) for n, pose in pairs])


def walk(count, reach=1.0):
    """Poses along a smooth path that rises and falls, looking down at the sphere."""
    for azimuth in np.linspace(-reach, reach, count):
        height = 0.6 + 0.15 * np.sin(4 * azimuth)
        back = np.array([np.cos(azimuth) * np.cos(height), np.sin(azimuth) * np.cos(height), np.sin(height)])
        right = np.array([-np.sin(azimuth), np.cos(azimuth), 0])
        pose = np.eye(4)
        pose[:3, :3] = TURN @ np.stack([right, np.cross(back, right), back], 1)
        pose[:3, 3] = CENTRE + TURN @ back * (3 + 0.3 * np.cos(3 * azimuth))
        yield pose


def photo(pose, w, h, focal):
    local = local_rays(w, h, focal, focal, w / 2, h / 2)
    return Image.fromarray(trace(pose, local, room=True, mottled=True)[..., :3])


def similarity(found, true):
    """The scale, rotation and shift that take the (n, 3) points `found` nearest to `true`."""
    ours, theirs = found - found.mean(0), true - true.mean(0)
    rotation = Rotation.align_vectors(theirs, ours)[0].as_matrix()
    scale = np.linalg.norm(theirs) / np.linalg.norm(ours)
    return scale, rotation, true.mean(0) - scale * rotation @ found.mean(0)


def pose_errors(found, true):
    """After a similarity alignment: the worst position, as a share of the scene's distance, and the worst degrees."""
    found, true = np.array(found), np.array(true)
    scale, rotation, shift = similarity(found[:, :3, 3], true[:, :3, 3])
    misses = np.linalg.norm(scale * found[:, :3, 3] @ rotation.T + shift - true[:, :3, 3], axis=1)
    turns = Rotation.from_matrix((rotation @ found[:, :3, :3]).transpose(0, 2, 1) @ true[:, :3, :3])
    return misses.max() / 3, np.degrees(turns.magnitude().max())
