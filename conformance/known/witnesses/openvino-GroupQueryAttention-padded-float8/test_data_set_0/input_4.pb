B
past_valueJPдЁаbKnCm]їов«оЏееиз\]ZfџЏNmnffLй•Sdeге`nk№TдгSд]fдоiкл—кmmЏcзlжXиdоWияn]dйfнвpбU