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
    PHOTO_FACES,
    PHOTO_RESOLUTION,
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

__all__ = ["GUIDED_SHARE", "NOT_FOR_VIEWS", "OUTPUTS", "PHOTO_FACES", "PHOTO_RESOLUTION", "GuidedRays", "ObjectBatch"]
__all__ += ["Objects", "Photo", "Rays", "SavedCameras", "Scene", "ScoredObjects", "TrainingObjects", "View"]
__all__ += ["allreduce_bandwidth", "avoid_old_mps", "begin_rendering", "check_intrinsics", "check_not_blind"]
__all__ += ["check_rays_meet_box", "clock", "colour_and_depth", "density_surface", "depth_pixels", "describe_processes"]
__all__ += ["draw_cameras", "draw_orbit", "draw_views", "field_colours", "find_inputs", "find_meshes", "find_stage"]
__all__ += ["framed_photo", "fused_surface", "gradients_are_means", "in_colmap", "inputs_fingerprint", "is_rendered"]
__all__ += ["is_video", "judge_fit", "load_objects", "measure_mesh", "on_every_process", "orbit_cameras"]
__all__ += ["orbit_pixels", "own_gradients", "posed_images", "publish_outputs", "rays_of", "read_cameras"]
__all__ += ["read_capture", "read_photos", "read_solid", "read_video", "read_views", "rendering_workers"]
__all__ += ["require_colmap", "retrieval_errors", "same_weights", "save_fit", "save_gif", "scene_of", "scene_of_photo"]
__all__ += ["scene_views", "score_depths", "score_views", "shoot", "shot_colours", "simplified", "sparse_depths"]
__all__ += ["too_many", "traced_photos", "training_list", "typical_view", "view_reading", "with_photos", "write_mesh"]
__all__ += ["write_photos", "write_transforms", "write_views"]
