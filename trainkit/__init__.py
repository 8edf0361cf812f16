"""The plain functions that the scripts share: set-up, data, checkpoints, logging and compression."""

from trainkit.augment import crop_and_flip, shifted_views
from trainkit.batches import eval_loader, index_loader, run_length, train_batches
from trainkit.checkpoints import resume
from trainkit.classification import images_to_score, write_predictions
from trainkit.compression import compress_gradients
from trainkit.data import Batch, ImageData, ImageSet, channel_statistics, hold_out, load_images, load_unlabelled
from trainkit.errors import UserError, blame, say
from trainkit.files import folder_name
from trainkit.launch import accelerator_settings, check_launch, on_main
from trainkit.loop import end_step, evaluation_due, steps, stoppable
from trainkit.metrics import log_evaluation, log_picture, record
from trainkit.naming import claim_output, evaluation_folders, needs_first_weights, output_folder, unclaimed
from trainkit.options import DataOptions, LaunchOptions, TrainOptions, common, option, parse_options
from trainkit.pictures import plot_confusion, plot_lines, save_gif, save_grid, save_image, writing_npz
from trainkit.presets import as_options, find_preset, read_yaml
from trainkit.run import finish_run, keep_best, open_run, write_results
from trainkit.seeds import derive_seed, generator, sample_noise
from trainkit.state import Run
from trainkit.weights import copy_weights, load_model, model_folder, save_model
