"""What fitting and rendering a triplane scene takes."""

from trainkit.tasks.triplane.camera_checks import judge_fit
from trainkit.tasks.triplane.capture import read_capture
from trainkit.tasks.triplane.colmap import in_colmap, posed_images
from trainkit.tasks.triplane.depth_maps import SavedCameras, orbit_cameras, read_cameras, save_fit, shoot, with_photos
from trainkit.tasks.triplane.eg3d_dataset import NOT_FOR_VIEWS, check_intrinsics, read_views, scene_views, warn_if_blind
from trainkit.tasks.triplane.machine_checks import (
    allreduce_bandwidth,
    avoid_old_mps,
    clock,
    describe_processes,
    gradients_are_means,
    on_every_process,
    own_gradients,
    same_weights,
)
from trainkit.tasks.triplane.mesh_files import write_mesh
from trainkit.tasks.triplane.mesh_views import find_meshes, read_solid, rendering_workers, write_views
from trainkit.tasks.triplane.meshes import (
    density_surface,
    field_colours,
    fused_surface,
    measure_mesh,
    shot_colours,
    simplified,
)
from trainkit.tasks.triplane.object_batches import ObjectBatch, ScoredObjects, TrainingObjects, retrieval_errors
from trainkit.tasks.triplane.object_views import framed_photo
from trainkit.tasks.triplane.objects import Objects, load_objects, typical_view
from trainkit.tasks.triplane.photos import (
    Photo,
    find_inputs,
    inputs_fingerprint,
    is_video,
    read_photos,
    read_video,
    traced_photos,
    write_photos,
)
from trainkit.tasks.triplane.rays import Rays, find_stage, rays_of, warn_if_missing_the_box
from trainkit.tasks.triplane.reconstruction import (
    OUTPUTS,
    draw_cameras,
    publish_outputs,
    require_colmap,
    write_transforms,
)
from trainkit.tasks.triplane.rendering import (
    Scene,
    colour_and_depth,
    depth_pixels,
    draw_orbit,
    draw_views,
    orbit_pixels,
    save_gif,
    scene_of,
    scene_of_photo,
    score_views,
)
from trainkit.tasks.triplane.sparse import GUIDED_SHARE, GuidedRays, score_depths, sparse_depths
from trainkit.tasks.triplane.transforms import training_list
from trainkit.tasks.triplane.views import View, view_reading

__all__ = ["GUIDED_SHARE", "NOT_FOR_VIEWS", "OUTPUTS", "GuidedRays", "Photo", "Rays", "SavedCameras", "Scene", "View"]
__all__ += ["allreduce_bandwidth", "avoid_old_mps", "check_intrinsics", "clock", "colour_and_depth", "density_surface"]
__all__ += ["depth_pixels", "describe_processes", "draw_cameras", "draw_orbit", "draw_views", "field_colours"]
__all__ += ["find_inputs", "find_stage", "fused_surface", "gradients_are_means", "inputs_fingerprint", "is_video"]
__all__ += ["judge_fit", "measure_mesh", "on_every_process", "orbit_cameras", "orbit_pixels", "require_colmap"]
__all__ += ["own_gradients", "publish_outputs", "rays_of", "read_cameras", "read_capture", "read_photos", "read_video"]
__all__ += ["read_views", "same_weights", "save_fit", "save_gif", "scene_of", "scene_views", "score_depths"]
__all__ += ["score_views", "shoot", "shot_colours", "simplified", "sparse_depths", "traced_photos", "training_list"]
__all__ += ["view_reading", "warn_if_blind", "warn_if_missing_the_box", "with_photos", "write_mesh", "write_transforms"]
__all__ += ["ObjectBatch", "Objects", "ScoredObjects", "TrainingObjects", "find_meshes", "framed_photo", "in_colmap"]
__all__ += ["load_objects", "posed_images", "read_solid", "rendering_workers", "retrieval_errors", "scene_of_photo"]
__all__ += ["typical_view", "write_photos", "write_views"]
