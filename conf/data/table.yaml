# Your own labelled file. Set data.path, and the columns if they have other names.
text: text
label: label
