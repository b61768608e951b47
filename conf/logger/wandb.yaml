mode: offline
project: patchsweep
entity: null
