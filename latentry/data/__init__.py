"""Row sources, and frames and files on their way in and out."""
