"""What fitting and rendering a triplane scene takes."""

from trainkit.run.bad_images import too_many
from trainkit.tasks.triplane.camera_checks import judge_fit
from trainkit.tasks.triplane.capture import read_capture
from trainkit.tasks.triplane.colmap import in_colmap, posed_images
from trainkit.tasks.triplane.depth_maps import SavedCameras, orbit_cameras, read_cameras, save_fit, shoot, with_photos
from trainkit.tasks.triplane.eg3d_dataset import (
    NOT_FOR_VIEWS,
    check_intrinsics,
    check_not_blind,
    read_views,
    scene_views,
)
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
from trainkit.tasks.triplane.mesh_folders import begin_rendering, find_meshes
from trainkit.tasks.triplane.mesh_views import is_rendered, rendering_workers, write_views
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
from trainkit.tasks.triplane.rays import Rays, check_rays_meet_box, find_stage, rays_of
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
from trainkit.tasks.triplane.solids import read_solid
from trainkit.tasks.triplane.sparse import GUIDED_SHARE, GuidedRays, score_depths, sparse_depths
from trainkit.tasks.triplane.transforms import training_list
from trainkit.tasks.triplane.views import View, view_reading

__all__ = ["GUIDED_SHARE", "NOT_FOR_VIEWS", "OUTPUTS", "GuidedRays", "ObjectBatch", "Objects", "Photo", "Rays"]
__all__ += ["SavedCameras", "Scene", "ScoredObjects", "TrainingObjects", "View", "allreduce_bandwidth", "avoid_old_mps"]
__all__ += ["begin_rendering", "check_intrinsics", "check_not_blind", "check_rays_meet_box", "clock"]
__all__ += ["colour_and_depth", "density_surface", "depth_pixels", "describe_processes", "draw_cameras", "draw_orbit"]
__all__ += ["draw_views", "field_colours", "find_inputs", "find_meshes", "find_stage", "framed_photo", "fused_surface"]
__all__ += ["gradients_are_means", "in_colmap", "inputs_fingerprint", "is_rendered", "is_video", "judge_fit"]
__all__ += ["load_objects", "measure_mesh", "on_every_process", "orbit_cameras", "orbit_pixels", "own_gradients"]
__all__ += ["posed_images", "publish_outputs", "rays_of", "read_cameras", "read_capture", "read_photos", "read_solid"]
__all__ += ["read_video", "read_views", "rendering_workers", "require_colmap", "retrieval_errors", "same_weights"]
__all__ += ["save_fit", "save_gif", "scene_of", "scene_of_photo", "scene_views", "score_depths", "score_views", "shoot"]
__all__ += ["shot_colours", "simplified", "sparse_depths", "too_many", "traced_photos", "training_list", "typical_view"]
__all__ += ["view_reading", "with_photos", "write_mesh", "write_photos", "write_transforms", "write_views"]
