"""The built-in stores. Nothing here imports fsspec until a URL is used."""

import ckport


@ckport.hookimpl
def ckport_register(registry: ckport.Registry) -> None:
    def add(names: str, target: str, summary: str, module: str | None = None, *, has_hosts: bool = False) -> None:
        extra = names.split()[0]
        for name in names.split():
            requires = [module] if module else []
            registry.add_store(
                name, f"{__name__}.{target}", summary=summary, has_hosts=has_hosts, requires=requires, extra=extra
            )

    add("s3 s3a", "s3:S3Store", "Amazon S3 and the servers that speak its protocol", "s3fs")
    add("gs gcs", "gcs:GcsStore", "Google Cloud Storage", "gcsfs")
    add("hf", "objects:HubStore", "the Hugging Face Hub, to read", "huggingface_hub")
    add("http https", "web:WebStore", "web servers, to read", "aiohttp", has_hosts=True)
    add("memory", "objects:MemoryStore", "the memory of this process")
    add("*", "filesystem:RemoteStore", "any other scheme of fsspec, or of a plugin's file system", has_hosts=True)
    registry.add_archive(
        "zip",
        f"{__name__}.zip:members",
        magic=[b"PK\x03\x04", b"PK\x05\x06"],
        suffixes=[".zip"],
        summary="zip archives, to read",
    )
    registry.add_archive(
        "tar",
        f"{__name__}.tar:members",
        magic=[b"ustar\0", b"ustar "],
        offset=257,
        suffixes=[".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tzst", ".nemo"],
        summary="tar archives, plain or compressed, to read",
    )
    registry.add_filesystem(
        "gfile",
        f"{__name__}.gfile:GFileSystem",
        summary="tf.io.gfile, for gfile+SCHEME:// and the schemes that only it knows",
        requires=["tensorflow"],
        extra="tensorflow",
    )
