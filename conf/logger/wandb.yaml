mode: offline
project: patchsweep
entity: null
# Online, the seconds that a run may take to start, and to finish its upload.
timeout: 60
