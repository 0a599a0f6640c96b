"""What a run does between two collections, and the state that this keeps."""
