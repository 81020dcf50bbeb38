"""Where bytes come from and go to: local files, URLs, staging and publishing."""
