defaults: [folder, _self_]

_target_: patchsweep.data.table.CsvData
name: csv
# A file with a column of images and a column of classes.
annotations: null
