"""The run folder, the file formats, and every migration."""
