import pytest
import torch
from vectors import DEVICE, REFERENCE, close, read_case

from models.triplane.cameras import Rig, camera_rays, orbit_cameras
from models.triplane.field import FieldDecoder, read_planes
from models.triplane.render import draws, interval_weights, render

pytestmark = pytest.mark.reference_triplane


@pytest.mark.parametrize("chunk", [0, 22])
@pytest.mark.parametrize("path", sorted((REFERENCE / "triplane").glob("*.json")), ids=lambda path: path.stem)
def test_rays_points_renders_and_gradients_match(path, chunk):
    case, given = read_case(path)
    settings, orbit, cameras = case["settings"], case["orbit"], given["in.camera"]
    shared = {name: value for name, value in (settings | orbit).items() if name in Rig.__annotations__}
    rig, side, planes = Rig(**shared), settings["resolution"], given["in.planes"].float().requires_grad_()
    close(orbit_cameras(rig, *torch.tensor(orbit["h_v"]).T)[:, :16], cameras[:, :16], 1e-5)
    (hidden, channels), colours = given["in.w1"].shape, len(given["in.w2"]) - 1
    decoder = FieldDecoder(channels, hidden, colours, settings["decoder_lr_mul"]).to(DEVICE)
    decoder.load_state_dict({name: given[f"in.{name}"] for name in decoder.state_dict()})

    def field(axes, colours):
        return lambda points: decoder(read_planes(planes, points, rig.box_warp, axes), colours)

    def maps(prefix, first, rendered):
        images = (each.reshape(len(cameras), side, side, -1).permute(0, 3, 1, 2) for each in rendered[:3])
        return dict(zip((f"{prefix}.{name}" for name in (first, "depth", "opacity")), images, strict=True))

    rays, axes = camera_rays(cameras, side), settings["plane_axes"]
    ours = dict(zip(("rays.origins", "rays.directions"), rays, strict=True))
    ours["points.features"] = read_planes(planes, given["in.points"], rig.box_warp, axes).mT
    ours["points.s"], ours["points.colour"] = field(axes, colours)(given["in.points"])
    for name, which in {"eval": axes, "eval_eg3d": "eg3d"}.items():
        ours |= maps(name, "rgb", render(field(which, 3), rig, *rays, *draws(rig, rays[0], False), chunk))

    stored = ((given[name] + 0.5) / 256 for name in ("in.xi", "in.u"))
    trained = render(field(axes, colours), rig, *rays, *stored, chunk, details=True)
    (trained.features[..., :3].square().sum() + trained.opacity.sum()).backward()
    ours |= maps("train", "features", trained)
    ours |= {"grad.planes": planes.grad[:, :, : given["grad.planes"].shape[2]], "grad.b1": decoder.b1.grad}
    t, s, w = (
        each.flatten(0, 1)[given["in.trace_rays"]] for each in (trained.distances, trained.densities, trained.weights)
    )
    coarse = t[:, : rig.n_coarse], s[:, : rig.n_coarse]
    trace = dict(
        t_coarse=coarse[0], s_coarse=coarse[1], w_coarse=interval_weights(*coarse), t_fine=t[:, rig.n_coarse :]
    )
    ours |= {f"trace.{name}": value for name, value in dict(trace, s_all=s.gather(1, t.argsort()), w_all=w).items()}

    assert ours.keys() == case["atol"].keys()
    for name, atol in case["atol"].items():
        close(ours[name], given[name], atol, case["rtol"])
